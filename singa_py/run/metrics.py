"""metrics.jsonl: a line of JSON for each logged step."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from singa_py.run import durable


class MetricsLine(msgspec.Struct):
    step: int
    gradient_norm: float | None = None


def append(path: Path, record: Mapping[str, object]) -> None:
    with path.open("ab") as file:
        file.write(msgspec.json.encode(record) + b"\n")


def read(path: Path) -> Iterator[MetricsLine]:
    """Without lines that are damaged, or being written."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                yield msgspec.json.decode(line, type=MetricsLine)


def truncate(path: Path, last_step: int) -> None:
    """Keep only the whole lines up to `last_step`, because later steps will be logged again."""
    with path.open("rb") as file:
        kept = b"".join(line for line in file if _stands(line, last_step))
    if len(kept) != path.stat().st_size:
        durable.replace(path, kept)


def _stands(line: bytes, last_step: int) -> bool:
    try:
        return (
            line.endswith(b"\n") and msgspec.json.decode(line, type=MetricsLine).step <= last_step
        )
    except (msgspec.DecodeError, UnicodeDecodeError):
        return False
