"""Fits a job into the memory that it may use, or refuses it. No choice here changes a bit."""

import bisect
from dataclasses import replace
from typing import NamedTuple, TypeVar

from singa_py.errors import JobError
from singa_py.job import Job, Training, TrainingSpec
from singa_py.job.building.training import Fit
from singa_py.job.spec.sizes import format_size
from singa_py.machine import granted_memory
from singa_py.step.footprint import Footprint, Load, Peak, bare_processes

_Spec = TypeVar("_Spec", bound=TrainingSpec)
_ROUGH_MARGIN = 2  # a job is not planned if this many times its rough peak fits


class TooLarge(JobError):
    """The job does not fit, whatever its passes give up."""


class MemoryPlan(NamedTuple):
    fit: Fit
    peak: Peak
    limit: int


def fitted(training: _Spec, load: Load) -> _Spec:
    """The same training, set to stay within its memory."""
    # Planning takes a second for a deep model, so a job with memory to spare goes without.
    rough = None if training.job.cluster.memory else Footprint(training, load).rough_peak()
    if rough is not None and _ROUGH_MARGIN * rough <= granted_memory():
        return replace(training, fit=Fit())
    return replace(training, fit=plan_memory(training, load).fit)


def plan_memory(training: TrainingSpec, load: Load) -> MemoryPlan:
    """Raises TooLarge, or another JobError if the model's own code fails."""
    job, footprint = training.job, Footprint(training, load)
    granted, state = granted_memory(), footprint.state()
    limit = min(granted, job.cluster.memory_bytes or granted)
    if state.total > granted:  # even a dry run of such a model may fail
        raise _too_large(training, load, state, limit, "at least")
    try:
        fit = _choose(footprint, limit)
        peak = footprint.peak(fit)
    except Exception as error:
        code = training.code if isinstance(training, Training) else None
        if code is None or isinstance(error, MemoryError):
            raise
        raise job.origin.error("model.python", code.describe(error)) from error
    if peak.total > limit:
        raise _too_large(training, load, peak, limit, "about")
    with_data = peak._replace(data=state.data + footprint.data.mapped_bytes)
    if with_data.total <= limit:
        return MemoryPlan(fit, with_data, limit)
    if job.cluster.memory_bytes:
        return MemoryPlan(fit._replace(releases_data=True), peak, limit)
    # The system drops mapped pages by itself once the memory that it grants is full.
    return MemoryPlan(fit, peak._replace(data=peak.data + limit - peak.total), limit)


def _choose(footprint: Footprint, limit: int) -> Fit:
    """The quickest fit within the limit, or the smallest if none is."""
    if footprint.uneven_peak(Fit()) <= limit:
        return Fit()

    def total(fit: Fit) -> int:
        return footprint.peak(fit).total

    most = min(footprint.most_grains(Fit()), footprint.share)
    widths = [most, *(1 << power for power in reversed(range((most - 1).bit_length())))]
    narrower = [Fit(grains) for grains in widths]
    if fit := next((fit for fit in narrower if total(fit) <= limit), None):
        return fit
    # Narrow passes need more gradients at once, so the narrowest is not always the smallest.
    recomputing = [Fit(grains, footprint.segments(grains)) for grains in widths]
    smallest = min(narrower + recomputing, key=total)
    if total(smallest) > limit:
        return smallest
    fits = [smallest._replace(recomputed=count) for count in range(smallest.recomputed + 1)]
    return fits[bisect.bisect_left(fits, True, key=lambda fit: total(fit) <= limit)]


def describe_memory(training: Training) -> tuple[Training, list[str]]:
    """The training as `singa-py train` would fit it on this machine, and lines that say how.

    A job of several processes is not refused if it may be meant for several machines.
    """
    job = training.job
    try:
        plan = plan_memory(training, Load.whole(job))
    except TooLarge:
        if job.cluster.memory_bytes or Load.whole(job) in _machine_each(job):
            raise
        plans = [plan_memory(training, load) for load in _machine_each(job)]
        largest = format_size(max(plan.peak.total for plan in plans))
        line = "Memory: the processes do not fit on this machine together. With a machine for each"
        return replace(training, fit=plans[0].fit), [f"{line}, the expected peak is {largest}."]
    peak, limit = format_size(plan.peak.total), format_size(plan.limit)
    lines = [f"Memory: expected peak {peak} of {limit} ({_parts(plan.peak)})."]
    if given_up := _given_up(training, plan.fit):
        lines.append(f"To fit, training {' and '.join(given_up)}. The result is the same.")
    return replace(training, fit=plan.fit), lines


def _machine_each(job: Job) -> list[Load]:
    workers, servers = job.cluster.workers or 1, job.cluster.servers
    if servers:
        return [Load(1, 0, 0, workers), Load(0, 1, 1 / servers, workers)]
    return [Load(1, 0, 1 / workers, workers)]


def _given_up(training: Training, fit: Fit) -> list[str]:
    found = []
    if fit.grains and fit.grains < training.model.grains_per_pass(training.grain):
        found.append(f"takes {fit.grains:,} grain(s) a pass")
    if fit.recomputed:
        found.append("recomputes activations in backward")
    if fit.releases_data:
        found.append("keeps no mapped data between passes")
    return found


def _parts(peak: Peak) -> str:
    sizes = sorted(peak._asdict().items(), key=lambda part: -part[1])
    return ", ".join(f"{name} {format_size(size)}" for name, size in sizes if size >= 1e6)


def _too_large(training: TrainingSpec, load: Load, peak: Peak, limit: int, how: str) -> TooLarge:
    job, bare = training.job, bare_processes(load)
    cures = ["smaller layers"]
    if training.grain > 1 and peak.activations > peak.total / 10:
        cures.append("a smaller train.grain")
    if load.workers > 1:
        cures.append("fewer workers on this machine")
    if job.train.mode in ("stale", "local"):
        cures.append(f"a smaller train.{'staleness' if job.train.mode == 'stale' else 'groups'}")
    if training.declarations.of_kind("sparse") and load.shards:
        cures.append("more cluster.servers on other machines, which share out the sparse tables")
    if limit <= bare:  # no model is small enough
        is_possible = load.workers > 1 and limit > bare_processes(Load(1, 0, 1, 1))
        cures = ["fewer workers on this machine"] if is_possible else []
    needs = f"training needs {how} {format_size(peak.total)} on this machine ({_parts(peak)})"
    if limit == job.cluster.memory_bytes:
        key, problem, more = "cluster.memory", "may use", "Raise it"
    else:
        key = f"model.{job.model.kind}"
        problem, more = "is granted", "Get more memory"
    cure = f"{more}, or use {', or '.join(cures)}" if cures else more
    reason = "" if cures else ", which is less than Python and the libraries take"
    where = job.origin.where(key)
    return TooLarge(f"{where}: {needs}, and {problem} {format_size(limit)}{reason}. {cure}.")
