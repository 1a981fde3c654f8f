"""metrics.jsonl: a line of JSON for each logged step."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from singa_py.run import durable


class _Line(msgspec.Struct):
    step: int


def append(path: Path, record: Mapping[str, object]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(record) + b"\n")


def cut_back(path: Path, last_step: int) -> None:
    """Keep only the whole lines up to `last_step`, because later steps will be logged again."""
    with path.open("rb") as file:
        kept = b"".join(line for line in file if _stands(line, last_step))
    if len(kept) != path.stat().st_size:
        durable.replace(path, kept)


def _stands(line: bytes, last_step: int) -> bool:
    try:
        return line.endswith(b"\n") and msgspec.json.decode(line, type=_Line).step <= last_step
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
