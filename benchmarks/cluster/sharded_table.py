"""A big sparse table beside a small one: `python -m benchmarks.cluster.sharded_table`."""

import signal
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import click
import numpy as np

from benchmarks.cluster.runs import on_one_machine
from benchmarks.harness.command import resident_megabytes
from benchmarks.harness.markdown import heads, row
from benchmarks.harness.running import Run

FIELDS, BATCH, WINDOW = 26, 512, 10
_WINDOWS_A_TURN = 5
_JOB = """\
[data]
train = {{ x = "x.npy", y = "y.npy" }}
normalize = "none"

[model]
layers = [
  {{ type = "embedding", rows = {rows}, units = 16, sparse = true }},
  {{ type = "flatten" }},
  {{ type = "linear", units = 256 }},
  {{ type = "relu" }},
  {{ type = "linear", units = 128 }},
  {{ type = "relu" }},
  {{ type = "linear", units = 2 }},
]
loss = "cross_entropy"

[train]
steps = {steps}
batch = {batch}
log_every = {window}
checkpoint_every = {save_at}

[updater]
type = "adagrad"
lr = 1e-2

[cluster]
servers = 2
workers = 2
threads = 1
"""


@dataclass
class Figures:
    touched: int
    start: float = 0
    steps: list[float] = field(default_factory=list)
    """The mean seconds of a step, in each window."""
    checkpoint: float = 0
    stall: float = 0
    finish: float = 0
    megabytes: dict[str, list[float]] = field(default_factory=dict)


def write_job(folder: Path, rows: int, steps: int, save_at: int) -> int:
    """Ids are uniform over the table, the worst case for every cache. Counts distinct ids."""
    x = np.random.default_rng(0).integers(rows, size=(steps * BATCH, FIELDS))
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", (x[:, 0] % 4 == 0).astype(np.int64))
    job = _JOB.format(rows=rows, steps=steps, batch=BATCH, window=WINDOW, save_at=save_at)
    (folder / "job.toml").write_text(job)
    touched = np.zeros(rows, bool)
    touched[x] = True
    return int(touched.sum())


def take_turn(run: Run, figures: Figures) -> None:
    """The window that holds the pause does not count."""
    before = run.folder.line_count
    run.send(signal.SIGCONT)
    run.until_lines(before + 1 + _WINDOWS_A_TURN)
    run.send(signal.SIGSTOP)
    figures.steps += [x["seconds"]["wall"] / WINDOW for x in run.folder.metrics[before + 1 :]]


def finish_run(run: Run, figures: Figures, steps: int, save_at: int) -> None:
    pids = {role: run.folder.pids_of(role) for role in ("worker", "server")}
    figures.megabytes = {role: [0] * len(own) for role, own in pids.items()}

    def note_peaks() -> bool:
        for role, own in pids.items():
            peaks = zip(figures.megabytes[role], map(resident_megabytes, own), strict=True)
            figures.megabytes[role] = list(map(max, peaks))
        return (run.folder.path / "result.json").exists()

    run.send(signal.SIGCONT)
    due = run.until_lines(save_at // WINDOW)
    saves = run.folder.path / "checkpoints"
    saved = run.until("a checkpoint", lambda: any(saves.glob("step-*.safetensors")))
    figures.checkpoint = saved - due
    note_peaks()
    run.until_lines(steps // WINDOW)
    figures.stall = max(x["seconds"]["wall"] for x in run.folder.metrics[save_at // WINDOW :])
    run.until("its result", note_peaks)
    last_line, result = (run.folder.path / name for name in ("metrics.jsonl", "result.json"))
    figures.finish = result.stat().st_mtime - last_line.stat().st_mtime
    run.finish()


def measure(sizes: list[int], turns: int) -> list[Figures]:
    # A turn may overrun by a window, and the checkpoint must come after all of them.
    save_at = (turns * (_WINDOWS_A_TURN + 2) + 2) * WINDOW
    steps, runs = save_at + save_at // WINDOW // 2 * WINDOW, []
    with ExitStack() as stack:
        for rows in sizes:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            figures = Figures(write_job(folder, rows, steps, save_at))
            run = stack.enter_context(on_one_machine([str(folder / "job.toml")]))
            figures.start = run.until_lines(1) - run.began
            run.send(signal.SIGSTOP)
            runs.append((run, figures))
        for _ in range(turns):
            for run, figures in runs:
                take_turn(run, figures)
        for run, figures in runs:
            finish_run(run, figures, steps, save_at)
    return [figures for _, figures in runs]


@click.command(context_settings={"show_default": True})
@click.option("--rows", type=click.IntRange(50), default=50_000_000, help="The big table's.")
@click.option("--turns", type=click.IntRange(1), default=6)
def main(rows: int, turns: int) -> None:
    """Train both on 2 servers and 2 workers, in turns. Leave the machine idle.

    50 million rows need 12 GB of memory, and 9 GB in the temporary folder.
    """
    sizes = [rows // 50, rows]
    small, big = both = measure(sizes, turns)
    heads("Rows of 16", *(f"{size:,}" for size in sizes))
    row("Rows trained", *(f"{x.touched:,}" for x in both))
    row("Step, ms", *(f"{1e3 * median(x.steps):.1f}" for x in both))
    row("Over the small table's (at most 1.5)", 1, f"{median(big.steps) / median(small.steps):.2f}")
    for role, target in ("worker", " (under 500)"), ("server", ""):
        peaks = (", ".join(f"{size:,.0f}" for size in x.megabytes[role]) for x in both)
        row(f"Peak resident MB of each {role}{target}", *peaks)
    row(f"From the command to step {WINDOW}, s", *(f"{x.start:.1f}" for x in both))
    row("A checkpoint, until it is durable, s", *(f"{x.checkpoint:.1f}" for x in both))
    row(f"The slowest {WINDOW} steps meanwhile, s", *(f"{x.stall:.2f}" for x in both))
    row("From the last step to the result, s", *(f"{x.finish:.1f}" for x in both))


if __name__ == "__main__":
    main()
