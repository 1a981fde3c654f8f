"""metrics.jsonl, with a line of JSON for each logged step, and dates.jsonl beside it.

The dates stand apart because programs compare runs' metrics and add up their `seconds`.
"""

import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import msgspec

from singa_py.run.files import DATES, read_lines


class MetricsLine(msgspec.Struct):
    step: int
    gradient_norm: float | None = None


class _Date(msgspec.Struct):
    step: int
    time: float


def append(path: Path, record: Mapping[str, object]) -> None:
    date = {"step": record["step"], "time": time.time()}
    for target, line in (path, record), (path.with_name(DATES), date):
        with target.open("ab") as file:
            file.write(encode(line))


def encode(record: Mapping[str, object]) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def read_dates(folder: Path) -> dict[int, float]:
    """When each step was last logged, in seconds since 1970."""
    return {date.step: date.time for date, _ in read_lines(folder / DATES, _Date)}


def read(path: Path) -> Iterator[MetricsLine]:
    return (record for record, _ in read_lines(path, MetricsLine))


def until(path: Path, last_step: int) -> bytes:
    """The whole lines up to `last_step`."""
    lines = (line for record, line in read_lines(path, MetricsLine) if record.step <= last_step)
    return b"".join(line for line in lines if line.endswith(b"\n"))
