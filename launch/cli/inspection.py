"""`singa-py check`, `graph` and `report`: what a job would train, and what its runs did."""

from pathlib import Path

from singa_py.columns import aligned
from singa_py.job import Training, load_job, prepare
from singa_py.kernels.runtime.program import ceil_div
from singa_py.kernels.runtime.threads import set_threads
from singa_py.launch import cores
from singa_py.launch.exits import say
from singa_py.report.layers import tabulate_layers
from singa_py.report.page import write_report
from singa_py.workers.determinism import check_repeatable


def _describe_model(training: Training) -> list[str]:
    layers = tabulate_layers(training.model, is_python=training.code is not None)
    return [*aligned([layers.HEADINGS, *layers.rows], layers.NUMERIC), *layers.remarks]


def check(job_file: Path, overrides: list[str]) -> str:
    training = prepare(load_job(job_file, overrides), may_lack_files=True)
    check_repeatable(training)
    sizes = ", ".join(f"{len(dataset):,} {split}" for split, dataset in training.data.items())
    batch = training.batches.size(0)
    grains = ceil_div(batch, training.grain)
    return "\n".join(
        [
            *training.remarks,
            *_describe_model(training),
            *[f"Examples: {sizes}."] * (not training.absent),
            f"Steps: {training.steps:,}, each on {batch:,} examples in {grains:,} grain(s), "
            f"which is work for up to {grains:,} worker(s).",
        ]
    )


def dot(job_file: Path, overrides: list[str]) -> str:
    training = prepare(load_job(job_file, overrides), may_lack_files=True)
    for notice in training.job.origin.notices:
        say(notice)
    return training.model.sample_graph.to_dot()


def report(runs: tuple[Path, ...], out: Path, tensorboard: Path | None) -> str:
    set_threads(cores.granted_cores())
    return write_report(runs, out, tensorboard)
