"""`singa-py check`, `graph` and `report`: what a job would train, and what its runs did."""

from collections.abc import Sequence
from pathlib import Path

from singa_py.columns import aligned
from singa_py.job import load_job, prepare
from singa_py.kernels.runtime.program import ceil_div
from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch import cores
from singa_py.launch.exits import say
from singa_py.launch.rank.device import check_device
from singa_py.report.layers import tabulate_layers
from singa_py.report.page import write_report
from singa_py.step.memory import describe_memory
from singa_py.workers.determinism import check_repeatable


def check(job_file: Path, overrides: Sequence[str]) -> str:
    training = prepare(load_job(job_file, overrides), may_lack_files=True)
    check_device(training)
    training, memory = describe_memory(training)
    check_repeatable(training)
    layers = tabulate_layers(training.model, is_python=training.job.model.kind != "layers")
    table = aligned([layers.HEADINGS, *layers.rows], layers.NUMERIC)
    lines = [*training.remarks, *table, *layers.remarks]
    if not training.absent:
        sizes = ", ".join(f"{len(dataset):,} {split}" for split, dataset in training.data.items())
        lines.append(f"Examples: {sizes}.")
    batch = training.batches.size(0)
    grains = ceil_div(batch, training.grain)
    lines.append(
        f"Steps: {training.steps:,}, each on {batch:,} examples in {grains:,} grain(s), "
        f"which is work for up to {grains:,} worker(s)."
    )
    return "\n".join([*lines, *memory])


def dot(job_file: Path, overrides: Sequence[str]) -> str:
    training = prepare(load_job(job_file, overrides), may_lack_files=True)
    for notice in training.job.origin.notices:
        say(notice)
    return training.model.sample_graph.to_dot()


def report(runs: tuple[Path, ...], out: Path, tensorboard: Path | None) -> str:
    set_threads(cores.threads_within_limit(cores.granted_cores()))
    return write_report(runs, out, tensorboard)
