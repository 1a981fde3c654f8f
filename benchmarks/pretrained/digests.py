"""One digest on every layout: `python -m benchmarks.pretrained.digests FOLDER`."""

import json
import shutil
import signal
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from benchmarks.harness.command import SINGA_PY, BenchmarkError, Command, wait_for
from benchmarks.harness.markdown import heads, row
from benchmarks.pretrained.workloads import JOBS, shortened
from singa_py.kernels.lang.target import WIDTH

_STEPS, _SAVED_STEP = 4, 2
_TIMEOUT_SECONDS = 1200


def _finish(command: Command) -> str:
    with command:
        wait_for("the run to end", lambda: command.has_ended, 0.1, _TIMEOUT_SECONDS)
        command.finish(0)
        return command.output


def _digests(job_file: Path, scratch: Path) -> Iterator[tuple[str, str]]:
    out, other_width = scratch / "run", 8 if WIDTH != 8 else 4
    job = str(job_file), f"--out={out}", *shortened(job_file, _STEPS, scratch)

    def digest() -> str:
        found: str = json.loads((out / "result.json").read_text())["digest"]
        shutil.rmtree(out)
        return found

    layouts = {
        "One process": (["train"], {}),
        "3 workers and a server": (["train", "--workers=3", "--servers=1"], {}),
        "2 MPI ranks": (["mpirun", "-n", "2"], {}),
        f"Vectors of {other_width}": (["train"], {"SINGA_PY_VECTOR_WIDTH": str(other_width)}),
    }
    for name, (words, environment) in layouts.items():
        _finish(Command(*SINGA_PY, *words, *job, environment=environment))
        yield name, digest()
    saved = out / "checkpoints" / f"step-{_SAVED_STEP:09d}.safetensors"
    with Command(*SINGA_PY, "train", *job, f"--set=train.checkpoint_every={_SAVED_STEP}") as first:
        wait_for("a checkpoint", lambda: saved.exists() or first.has_ended, 0.01, _TIMEOUT_SECONDS)
        first.send(signal.SIGKILL)
    output = _finish(Command(*SINGA_PY, "train", "--workers=2", *job))
    if f"after step {_SAVED_STEP}\n" not in output:
        raise BenchmarkError(f"the killed run did not go on from step {_SAVED_STEP}:\n{output}")
    yield "Killed, and resumed on 2 workers", digest()


@click.command(context_settings={"show_default": True})
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--job", "jobs", multiple=True, default=JOBS, help="A file of FOLDER, less .toml.")
def main(folder: Path, jobs: Sequence[str]) -> None:
    """Train a few steps of the fine-tuning jobs in FOLDER. Fails if a job's digests differ."""
    heads("Job", "Layout", "Digest")
    for job in jobs:
        digests = set()
        with tempfile.TemporaryDirectory() as scratch:
            for layout, digest in _digests(folder / f"{job}.toml", Path(scratch)):
                row(job, layout, f"`{digest[:16]}`")
                digests.add(digest)
        if len(digests) > 1:
            raise BenchmarkError(f"the digests of {job} differ")


if __name__ == "__main__":
    main()
