"""metrics.jsonl: a line of JSON for each logged step."""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from singa_py.run import durable
from singa_py.run.files import read_lines

DATE = "since_1970"


class MetricsLine(msgspec.Struct):
    step: int
    gradient_norm: float | None = None


def append(path: Path, record: Mapping[str, object]) -> None:
    """The record's `seconds` gain the date, which the server cannot read from its own clock."""
    if isinstance(seconds := record.get("seconds"), Mapping):
        record = {**record, "seconds": {**seconds, DATE: time.time()}}
    with path.open("ab") as file:
        file.write(msgspec.json.encode(record) + b"\n")


def read(path: Path) -> Iterator[MetricsLine]:
    return (record for record, _ in read_lines(path, MetricsLine))


def truncate(path: Path, last_step: int) -> None:
    """Keep only the whole lines up to `last_step`, because later steps will be logged again."""
    lines = (line for record, line in read_lines(path, MetricsLine) if record.step <= last_step)
    kept = b"".join(line for line in lines if line.endswith(b"\n"))
    if len(kept) != path.stat().st_size:
        durable.replace(path, kept)
