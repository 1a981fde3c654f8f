"""Time to prepare a large table, and memory to train on it: `python -m benchmarks.speed.big_table`.

Linux only: private memory is RssAnon in /proc, read every 20 ms. Mapped files do not count.
"""

import contextlib
import tempfile
import time
from pathlib import Path

import click
import numpy as np

from benchmarks.harness.command import SINGA_PY, Command, resident_megabytes
from benchmarks.harness.markdown import heads, row

LIMIT_MB = 1000
NUMBERS, BLOCK_ROWS = 24, 20_000
JOB = """\
[data]
train = "table.csv"
holdout = 0.001

[model]
layers = [{ type = "linear", units = 64 }, { type = "relu" }, { type = "linear", units = 2 }]
loss = "cross_entropy"

[train]
steps = 300
batch = 256

[updater]
type = "adam"
"""


def write_table(path: Path, megabytes: float) -> int:
    """One block of numbers with gaps, a category and an id, repeated. Returns the row count."""
    random = np.random.default_rng(0)
    lines = []
    for values in random.normal(size=(BLOCK_ROWS, NUMBERS)).tolist():
        cells = [f"{value:.5f}" if abs(value) < 3 else "" for value in values]
        cells += [f"region {random.integers(8)}", str(random.integers(5000))]
        lines.append(",".join([*cells, "yes" if values[0] + values[1] > 0 else "no"]) + "\n")
    block = "".join(lines).encode()
    repeats = max(1, round(megabytes * 1e6 / len(block)))
    names = [*(f"n{i}" for i in range(NUMBERS)), "region", "shop_id", "label"]
    with path.open("wb") as file:
        file.write(",".join(names).encode() + b"\n")
        file.writelines([block] * repeats)
    return repeats * BLOCK_ROWS


def private_megabytes(pid: int) -> dict[int, float]:
    """The private memory of a process and of each of its descendants."""
    found = {}
    with contextlib.suppress(OSError):
        if size := resident_megabytes(pid, "RssAnon"):
            found[pid] = size
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in children.read_text().split():
                found |= private_megabytes(int(child))
    return found


def train(folder: Path, workers: int) -> tuple[float, list[float]]:
    """The seconds from the command's start to a finished cache entry, and each process's peak."""
    job, cache = folder / "job.toml", folder / "cache"
    job.write_text(JOB)
    words = [*SINGA_PY, "train", str(job), "--out", str(folder / "run"), "--workers", str(workers)]
    peaks: dict[int, float] = {}
    start = time.time()
    with Command(*words, environment={"SINGA_PY_DATA_CACHE": str(cache)}) as command:
        while not command.has_ended:
            for pid, size in private_megabytes(command.process.pid).items():
                peaks[pid] = max(size, peaks.get(pid, 0))
            time.sleep(0.02)
        command.finish(0)
    (checksums,) = cache.glob("*/checksums")
    return checksums.stat().st_mtime - start, list(peaks.values())


@click.command(context_settings={"show_default": True})
@click.option(
    "--megabytes", type=click.FloatRange(1), default=4000, help="The larger table's size."
)
@click.option("--workers", type=click.IntRange(1), default=2)
@click.option(
    "--folder",
    type=click.Path(exists=True, file_okay=False),
    default=".",
    help="A folder with room for 2.5 times the table.",
)
def main(megabytes: float, workers: int, folder: str) -> None:
    names = "CSV, MB", "rows", "preparation, s", "MB/s", "peak private MB of each process"
    heads(*names, right=range(4))
    for size in (megabytes / 10, megabytes):
        with tempfile.TemporaryDirectory(prefix="big-table-", dir=folder) as scratch:
            rows = write_table(table := Path(scratch, "table.csv"), size)
            size = table.stat().st_size / 1e6
            seconds, peaks = train(Path(scratch).resolve(), workers)
        each = ", ".join(f"{peak:.0f}" for peak in peaks)
        row(f"{size:,.0f}", f"{rows:,}", f"{seconds:.1f}", f"{size / seconds:.0f}", each)
        if max(peaks) >= LIMIT_MB:
            raise click.ClickException(f"a process took {LIMIT_MB} MB or more")


if __name__ == "__main__":
    main()
