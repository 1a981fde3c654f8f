"""What can be read of a run from outside, even while it goes on."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

Line = dict[str, Any]


class Folder(NamedTuple):
    path: Path

    @property
    def metrics(self) -> list[Line]:
        """The whole lines so far."""
        return [json.loads(line) for line in self._read("metrics.jsonl").split(b"\n")[:-1]]

    @property
    def line_count(self) -> int:
        """`len(metrics)` without parsing, which would take time from the measured run."""
        return self._read("metrics.jsonl").count(b"\n")

    @property
    def step(self) -> int:
        """The step of the last whole line of metrics. It falls when the run rolls back."""
        with suppress(FileNotFoundError), (self.path / "metrics.jsonl").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
            for line in file.read().split(b"\n")[-2:-1]:
                with suppress(ValueError):
                    return int(json.loads(line)["step"])
        return 0

    @property
    def pids(self) -> dict[str, int]:
        """By name, such as "worker 1". Servers come first, starting with the coordinator."""
        listed = json.loads(self._read("processes.json") or b"[]")
        return {f"{entry['role']} {entry['rank']}": entry["pid"] for entry in listed}

    def pids_of(self, role: str) -> list[int]:
        return [pid for name, pid in self.pids.items() if name.startswith(role)]

    @property
    def checkpoints(self) -> set[str] | None:
        """The names of those that are durable. None for a peer, which saves nothing."""
        folder = self.path / "checkpoints"
        return {x.name for x in folder.glob("step-*.safetensors")} if folder.exists() else None

    @property
    def faults(self) -> str:
        return self._read("faults.jsonl").decode()

    @property
    def result(self) -> dict[str, Any]:
        return dict(json.loads((self.path / "result.json").read_bytes()))

    def _read(self, name: str) -> bytes:
        try:
            return (self.path / name).read_bytes()
        except FileNotFoundError:
            return b""
