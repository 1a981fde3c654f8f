"""`singa-py status`: a run's step, the health of its processes, and its faults so far."""

import socket
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from singa_py.columns import aligned, printable
from singa_py.run import health, metrics
from singa_py.run.files import METRICS, STATUS
from singa_py.run.health import Fault, Process
from singa_py.run.view import RunView

_QUIET_SECONDS = 10  # a run writes its status about once a second
_MOST_FAULTS = 20


class _RunSummary(msgspec.Struct):
    state: str
    step: int
    steps: int | None
    checkpoint: int | None
    activity: str | None
    waiting_for: str | None
    seconds_since_news: float | None
    error: str | None
    processes: list[Process]
    faults: list[Fault]


def status(path: Path, as_json: bool) -> str:
    report = _read_status(path)
    return msgspec.json.encode(report).decode() if as_json else "\n".join(_lines(path, report))


def _read_status(path: Path) -> _RunSummary:
    is_alive = health.is_alive(path)  # first, so that a run which ends meanwhile is not "stopped"
    run, latest, listed = RunView(path), health.read_status(path), health.read_processes(path)
    if is_alive:
        state = "running"
    elif is_alive is None and listed:
        state = _state_of_format_1(listed[0])
    elif run.is_finished:
        state = "finished"
    else:
        state = "killed" if is_alive is False else "failed" if latest.error else "stopped"

    saved, age = max(run.saved, default=None), None
    logged = max((line.step for line in metrics.read(path / METRICS)), default=0)
    step = max(saved or 0, logged, 0 if state == "stopped" else latest.step or 0)
    processes = latest.processes or listed
    if state == "running":
        with suppress(FileNotFoundError):
            age = round(max(0, time.time() - (path / STATUS).stat().st_mtime), 1)
    else:
        label = "unknown" if state in ("killed", "unknown") else "ended"
        processes = [msgspec.structs.replace(process, health=label) for process in processes]
    return _RunSummary(
        state=state,
        step=step,
        steps=run.job.get("train", {}).get("steps"),
        checkpoint=saved,
        activity=latest.state if state == "running" else None,
        waiting_for=latest.waiting_for if state == "running" else None,
        seconds_since_news=age,
        error=latest.error if state == "failed" else None,
        processes=processes,
        faults=health.read_faults(path),
    )


def _state_of_format_1(coordinator: Process) -> str:
    """A run folder of format 1 has no status, so check whether its coordinator is alive."""
    if coordinator.host != socket.gethostname():
        return "unknown"
    return "running" if Path(f"/proc/{coordinator.pid}").exists() else "killed"


def _lines(path: Path, report: _RunSummary) -> list[str]:
    activity = f" ({report.activity})" if report.activity else ""
    total = f" of {report.steps:,}" if report.steps else ""
    saved = (
        f"last checkpoint at step {report.checkpoint:,}" if report.checkpoint else "no checkpoint"
    )
    lines = [f"{path}: {report.state}{activity}, step {report.step:,}{total}, {saved}"]
    if report.waiting_for:
        lines.append(f"Its coordinator waits for {report.waiting_for}.")
    if (age := report.seconds_since_news or 0) > _QUIET_SECONDS:
        lines.append(f"No update for {age:,.0f} s: the coordinator is alive, but busy or frozen.")
    if report.error:
        lines.append(report.error)
    if report.state == "unknown":
        lines.append("It runs on another host, or was killed there. Ask on that host.")
    elif report.state in ("stopped", "killed"):
        lines.append("To resume the run, repeat the command that started it.")
    if report.processes:
        rows = [["process", "host", "pid", "health", "grains/s"], *map(_row, report.processes)]
        lines += ["", *aligned(rows, numeric={2, 4})]
    shown = report.faults[-_MOST_FAULTS:]
    part = f", the last {len(shown)} of them here" if len(shown) < len(report.faults) else ""
    lines += ["", f"{len(report.faults):,} fault(s){part}:" if shown else "No faults."]
    for fault in shown:
        step = "" if fault.step is None else f"step {fault.step:,}: "
        lines.append(f"{fault.time}  {step}{fault.text}")
    # Some of this text comes from other hosts, so keep control characters off the terminal.
    return list(map(printable, lines))


def _row(process: Process) -> list[str]:
    name = process.role if process.rank is None else f"{process.role} {process.rank}"
    speed = f"{process.grains_per_second:,.1f}" if process.grains_per_second else ""
    return [name, process.host, str(process.pid), process.health or "", speed]
