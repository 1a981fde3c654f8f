"""The lines that a run prints about its job, its layout and its scores."""

import platform
from collections.abc import Iterator, Mapping

from singa_py.columns import figure, printable
from singa_py.job import TrainingSpec
from singa_py.run.history.lengthening import STEPS
from singa_py.server.roster import Roster


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + "s" * (number != 1)


def _figures(scores: Mapping[str, float]) -> str:
    return ", ".join(
        f"{printable(key)} {figure(key, x)}" for key, x in scores.items() if key != "count"
    )


def describe_scores(split: str, scores: Mapping[str, float]) -> str:
    return f"{split}: {_figures(scores)} on {count(int(scores['count']), 'example')}"


def describe_baseline(baseline: Mapping[str, float]) -> str:
    return f"guessing scores {_figures(baseline)}"


def ignored_epochs(training: TrainingSpec) -> str | None:
    """A run's own job file has both lengths. One who sets only the steps means them to win."""
    train, overridden = training.job.train, training.job.origin.overridden
    if not train.epochs or (STEPS in overridden and "train.epochs" not in overridden):
        return None
    if (wanted := training.batches.first_of_epoch(train.epochs)) == training.steps:
        return None
    return (
        "train.epochs has no effect, because the job has train.steps. "
        f"For {count(train.epochs, 'epoch')}, add --set {STEPS}={wanted}."
    )


def introduction(training: TrainingSpec, roster: Roster) -> Iterator[str]:
    train, workers, servers = training.job.train, roster.workers, roster.layout.servers
    grains = training.grains(0)
    yield from training.remarks
    yield (
        f"{count(training.declarations.size('dense', 'sparse'), 'parameter')}, "
        f"{count(training.batches.examples, 'example')}, {count(training.steps, 'step')} "
        f"of {count(grains, 'grain')}"
    )
    threads = f" of {count(workers[-1].hello.threads, 'thread')}" if workers else ""
    machines = len({node.hello.machine for node in roster.nodes.values()})
    yield (
        f"{count(len(workers), 'worker')}{threads}"
        + (f" and {count(servers, 'server')}" if servers else "")
        + (f" on {machines} machines" if machines > 1 else "")
    )
    if (cpu := platform.machine()) != "x86_64":
        yield (
            "Same bits has been checked on x86-64, and on aarch64 only under emulation; "
            f"this CPU is {cpu}. To check it here, use `singa-py replay` on a run from another "
            "machine."
        )
    if (spare := len(workers) - grains * (train.groups or 1)) > 0:
        yield (
            f"{count(spare, 'worker')} will stand by, as a step has only "
            f"{count(grains, 'grain')}. A smaller train.grain makes more, but changes the result."
        )
    if training.job.cluster.audit and len(workers) < 2:
        yield "cluster.audit checks nothing until there are two workers."
