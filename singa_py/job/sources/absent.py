"""The files that a job names and that are not there, when only its model is wanted."""

import os
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Absent:
    is_allowed: bool = False
    paths: list[Path] = field(default_factory=list)

    def lacks(self, *paths: Path) -> bool:
        """Whether to go on without these files. If that is not allowed, reading them says why."""
        gone = [path for path in paths if self.is_allowed and not os.path.exists(path)]
        self.paths += [path for path in gone if path not in self.paths]
        return bool(gone)

    def describe(self) -> list[str]:
        return [f"Absent, and so not read: {path}" for path in self.paths]
