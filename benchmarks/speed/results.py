"""All that `benchmarks.speed.steps` has measured, as it is kept in results.json."""

from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import msgspec

from benchmarks.speed.overheads import Memory, Start
from benchmarks.speed.race import Record
from benchmarks.speed.whole_command import WholeCommand


@dataclass
class Speeds:
    records: dict[str, Record]
    multiply_adds: int
    """The multiply-adds of a step."""
    peak: float
    """The machine's multiply-adds a second, at the time."""

    def _median_ms(self, name: str) -> float:
        return median(turn["wall"] for turn in self.records[name].turns)

    def best(self, kind: str) -> str | None:
        """The fastest of the trainers whose names begin with `kind`."""
        names = [
            name for name, x in self.records.items() if name.startswith(kind) and not x.failure
        ]
        return min(names, key=self._median_ms, default=None)

    def best_ms(self, kind: str) -> float | None:
        return self._median_ms(name) if (name := self.best(kind)) else None

    def speed(self, kind: str, over: str) -> float | None:
        ours, theirs = self.best_ms(kind), self.best_ms(over)
        return theirs / ours if ours and theirs else None


@dataclass
class Results:
    machine: str
    speeds: dict[str, Speeds] = field(default_factory=dict)
    starts: dict[str, Start] = field(default_factory=dict)
    memory: dict[str, Memory] = field(default_factory=dict)
    help_seconds: float | None = None
    commands: dict[str, WholeCommand] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".draft")
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(self)))
        draft.replace(path)


def load_results(path: Path, machine: str) -> Results:
    """Load the results of earlier commands, which this command adds to."""
    if not path.exists():
        return Results(machine)
    return msgspec.json.decode(path.read_bytes(), type=Results)
