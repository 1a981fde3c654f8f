"""What a command is asked to do."""

import json
from typing import NamedTuple


class Order(NamedTuple):
    """What a child is to do. Under mpirun it finds the last four for itself."""

    job_file: str
    overrides: list[str]
    out: str
    stop_at: int | None = None
    replay: bool = False
    sockets: str | None = None
    rank: int = 0
    size: int = 0
    threads: int = 0

    def arguments(self) -> list[str]:
        return ["-c", "from singa_py.launch.rank import main; main()", json.dumps(self)]
