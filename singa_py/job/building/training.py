"""A job that has passed every check: all that a process needs to take part in its run."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from singa_py.column_names import INPUT, MASK
from singa_py.data.batches import Batches
from singa_py.data.feed import Dataset
from singa_py.data.loading import Absent, lost_differences
from singa_py.data.outliers import suspects
from singa_py.hub import digesting_weights
from singa_py.job.building.baselines import baselines
from singa_py.job.building.batches import augmented, batches_of, check_crops
from singa_py.job.building.branching import Branch
from singa_py.job.building.description import as_scored, describe
from singa_py.job.building.earlier import earlier_run, last_earlier_run, load_after
from singa_py.job.building.frozen import FrozenTensors, StandIn, find_stand_in, init_from_of
from singa_py.job.building.initial import (
    INITIAL_VALUES,
    FlatValues,
    copied_out,
    drawn_rows,
    drawn_values,
    initial_tensors,
)
from singa_py.job.building.kinds import fit, grain_for
from singa_py.job.building.leaks import leaks
from singa_py.job.building.models import legacy_remarks
from singa_py.job.building.snapshots import check_snapshots
from singa_py.job.building.summary import Summary
from singa_py.job.building.targets import set_units
from singa_py.job.sources.code import Code
from singa_py.job.spec.identity import resolved
from singa_py.job.spec.schema import Job
from singa_py.kernels.runtime.program import ceil_div
from singa_py.nn.declarations import TRAINED, Declarations
from singa_py.nn.losses import Regression
from singa_py.nn.metrics import MetricLayout
from singa_py.nn.model import Model
from singa_py.optim.schedules import Plateau, in_steps
from singa_py.run.files import checksum_of
from singa_py.run.history.lengthening import Length
from singa_py.run.history.parent import FINGERPRINT
from singa_py.run.writer import Keep

if TYPE_CHECKING:
    from singa_py.job.building.modules.stored import StoredModule

MOST_STEPS = 2**32  # the step is one 32-bit word of a random draw's counter


class Fit(NamedTuple):
    """What training gives up to stay within its memory. None of it changes a bit."""

    grains: int | None = None
    """The most grains in a pass. With None, speed alone decides."""
    recomputed: int = 0
    """How many of the graph's segments are computed again in backward."""
    releases_data: bool = False
    """Whether the pages of mapped data are dropped after each pass."""

    @property
    def splits_evenly(self) -> bool:
        """A split by the workers' speeds has more subtrees, and each takes a gradient."""
        return self.grains is not None


@dataclass(frozen=True, eq=False)
class TrainingSpec:
    """A checked job without its data and its model function. A server needs no more than this."""

    job: Job
    summary: Summary
    batches: Batches
    steps: int
    grain: int
    initial: dict[str, np.ndarray]
    """The tensors that files give, as `initial_tensors` leaves them."""
    frozen: FrozenTensors
    stand_in: StandIn | None
    """Set if `model.init_from` is gone. Then `initial` has only the frozen tensors."""
    record: dict[str, Any]
    """The job as the run folder stores it."""
    remarks: list[str]
    """What was inferred and noticed on the way, as lines to print."""
    fit: Fit = field(default=Fit(), kw_only=True)
    module: "StoredModule | None" = field(default=None, kw_only=True)
    branch: Branch | None = field(default=None, kw_only=True)

    @property
    def inherited_steps(self) -> int:
        return self.branch.step if self.branch else 0

    @property
    def updater_since(self) -> int:
        """The number of steps before the updater's state began."""
        return self.branch.updater_since if self.branch else 0

    @property
    def declarations(self) -> Declarations:
        return self.summary.declarations

    @property
    def metric_layout(self) -> MetricLayout:
        return self.summary.metric_layout

    def grains(self, step: int) -> int:
        return ceil_div(self.batches.size(step), self.grain)

    @property
    def schedule_offset(self) -> int:
        """What is added to a step to find its place in the schedule.

        A branch's epochs may have another length than its parent's. A schedule that counts epochs
        then goes on from the parent's epoch, not from its step.
        """
        first, shift = self.job.train.first_step or 0, self.batches.shift
        return first + shift if shift and self.job.updater.schedule.counts_epochs else first

    def rate(self, step: int, lr: float | None = None) -> float:
        """`lr` is the updater's rate as a plateau schedule has lowered it, if one has."""
        updater, first = self.job.updater, self.schedule_offset
        lr = updater.lr if lr is None else lr
        return updater.schedule.rate(lr, first + step, first + self.steps, self.batches.per_epoch)

    @property
    def plateau_every(self) -> int | None:
        """The steps between the checks of a plateau schedule."""
        rule = self.job.updater.schedule
        return in_steps(rule.every, self.batches.per_epoch) if isinstance(rule, Plateau) else None

    @property
    def round_steps(self) -> int:
        """How many steps count at a time: in mode "local" a round's, and otherwise one."""
        train = self.job.train
        return (train.groups or 1) * train.period if train.period else 1

    @property
    def keep(self) -> Keep:
        train = self.job.train
        # Lengthening needs the checkpoint before a short last round.
        least = 2 if (self.steps - self.inherited_steps) % self.round_steps else 1
        return Keep(max(least, train.keep_checkpoints), train.keep_every, self.round_steps)

    @property
    def length(self) -> Length:
        def equal_rates(other_steps: int, stop: int) -> int:
            other = replace(self, steps=other_steps)
            own = range(self.inherited_steps, stop)
            return next((t for t in own if self.rate(t) != other.rate(t)), stop)

        rule = self.job.train.early_stopping
        check_every = (rule.every or self.batches.per_epoch) if rule else None
        return Length(self.steps, equal_rates, check_every)

    def initial_value(self, name: str) -> np.ndarray:
        """A tensor before the first step: from `model.init_from`, or else drawn."""
        return self.initial_rows(name, range(self.declarations[name].shape[0]))

    def initial_rows(self, name: str, rows: range | np.ndarray) -> np.ndarray:
        """Some rows of `initial_value(name)`, without drawing the others."""
        if (given := self.initial.get(name)) is not None:
            places = slice(rows.start, rows.stop) if isinstance(rows, range) else rows
            return copied_out(given, places)
        return drawn_rows(self.job.seed, name, self.declarations[name], rows)

    def initial_values(self, name: str) -> FlatValues:
        """Those of `initial_value(name)`, for taking a piece at a time."""
        if (given := self.initial.get(name)) is not None:
            flat = given.reshape(-1)
            return lambda start, stop: copied_out(flat, slice(start, stop))
        return drawn_values(self.job.seed, name, self.declarations[name])

    def as_saved(self, tensors: dict[str, np.ndarray], steps: int) -> dict[str, np.ndarray]:
        """What a model's file holds, given the declared tensors after so many steps."""
        return self.module.state_dict(tensors, steps) if self.module else tensors

    def require_initial_values(self) -> None:
        """Raises JobError if the run can only go on from a checkpoint."""
        if self.stand_in and self.stand_in.copy.init_from.trained:
            raise self.job.origin.error(
                "model.init_from",
                f"{self.stand_in.gone} is gone, and with no checkpoint to go on from, the run "
                "needs it for the tensors that it trains. Restore it, or name its new place.",
            )


@dataclass(frozen=True, eq=False)
class Training(TrainingSpec):
    """A checked job with its data read and its model built, as a worker needs it."""

    model: Model
    data: dict[str, Dataset]
    code: Code | None
    """The model's code, if it is written in Python."""
    facts: dict[str, Any]
    absent: list[Path]
    """The files that were not there to read."""


def prepare(job: Job, may_lack_files: bool = False, out: Path | None = None) -> Training:
    """Raises JobError for anything that could be known to be wrong before training.

    With `may_lack_files`, the result may hold blanks, and is only for describing the model.
    `out` is the run's folder, whose frozen tensors may stand in for `model.init_from`.
    """
    if job.model.torch:
        from singa_py.job.building.modules.storing import stored

        with stored(job, None, out, absent=Absent(may_lack_files)) as (job, _):
            return _prepare(job, may_lack_files, out)
    return _prepare(job, may_lack_files, out)


def _prepare(job: Job, may_lack_files: bool, out: Path | None) -> Training:
    absent, stand_in = Absent(may_lack_files), find_stand_in(job, out)
    # The run's own description has whatever scaling it kept from an earlier run.
    earlier = earlier_run(stand_in.folder) if stand_in else last_earlier_run(job)
    with digesting_weights(job.model.pretrained):
        source, earlier = load_after(job, absent, earlier)
    check_crops(job, source)
    fitted = fit(job, source, earlier)
    model, data, code = fitted.model, fitted.data, fitted.code
    grain, about_grain = grain_for(job, model)
    data["train"] = augmented(job, data["train"])
    if job.model.reads_y:
        set_units(model.metric_layout, source.encoding)
    notes = [f"{split}: {note}" for split, each in source.splits.items() for note in each.notes]
    notes += [*source.remarks, *legacy_remarks(job, model, code, source.encoding)]
    if code and job.model.python and not job.model.python.startswith(f"{code.path}:"):
        notes.append(f"The model is the run's copy, {code.path}.")
    if job.model.python and job.data.weight:
        notes.append(f"The weights count only if the model applies the column {MASK!r} itself.")
    is_quantity = job.model.reads_y and isinstance(job.model.known_loss, Regression)
    notes += suspects(source.splits, source.encoding, is_quantity).notes
    notes += leaks(source.splits["train"], source.encoding)
    if INPUT in source.encoding.float64 and job.data.normalize in ("none", "unit"):
        notes.append(f'{lost_differences(INPUT)} Or set data.normalize = "standard".')
    fingerprints = source.fingerprints | (code.fingerprints if code else {})
    if model.frozen_first and "first_use_freezes" not in job.legacy:
        fingerprints["unfrozen"] = checksum_of(model.frozen_first)
    scored = {split: as_scored(dataset, fitted.module) for split, dataset in data.items()}
    summary = Summary(
        model.declarations,
        model.metric_layout,
        partial(
            describe,
            job,
            model,
            code,
            source.encoding,
            data["train"],
            source.facts,
            fitted.pretrained,
            fitted.module,
        ),
        model.floats_per_example,
        sizes={split: len(dataset) for split, dataset in data.items()},
        fingerprints=fingerprints,
        result_fields=_result_fields(job, data["train"], source.facts),
        remarks=[*source.encoding.describe(), *notes, *fitted.remarks, *about_grain],
        sources=dict(code.modules.texts if code else fitted.sources),
        axes=fitted.axes,
        grain=grain,
        pretrained=fitted.pretrained,
        baselines=baselines(job.model.known_loss, source.encoding, model, scored),
        tokens={split: dataset.tokens() for split, dataset in data.items() if dataset.time_axes},
    )
    spec = from_summary(job, summary, stand_in, absent)
    return Training(
        **vars(spec), model=model, data=data, code=code, facts=source.facts, absent=absent.paths
    )


def from_summary(
    job: Job,
    summary: Summary,
    stand_in: StandIn | None = None,
    absent: Absent | None = None,
) -> TrainingSpec:
    """The part of `prepare` that needs no data. It reads only the files of initial values."""
    absent, train, grain = absent or Absent(), job.train, summary.grain
    batches = batches_of(job, summary.sizes["train"])
    branch = Branch(job, summary) if train.branch_from else None
    batches = branch.going_on(batches) if branch else batches
    steps = train.steps or batches.first_of_epoch(train.epochs or 1)
    if branch:
        branch.require_room(steps)
    if steps > MOST_STEPS:
        key = "train.steps" if train.steps else "train.epochs"
        raise job.origin.error(
            key, f"{steps:,} steps is past the limit. Use {MOST_STEPS:,} at most."
        )
    check_snapshots(job, steps)
    if not summary.declarations.size(*TRAINED):
        problem = "there is nothing to train. Add a layer with parameters that are not frozen."
        if job.model.freeze:
            raise job.origin.error("model.freeze", "it leaves nothing to train. Freeze less.")
        raise job.origin.error(f"model.{job.model.kind}", problem)
    _check_validated_rules(job, summary)
    declared, fingerprints = summary.declarations, dict(summary.fingerprints)
    module = None
    origins: list[str]
    if job.model.torch:
        from singa_py.job.building.modules.stored import StoredModule

        module = StoredModule.read(job)
        fingerprints |= module.fingerprints
    if summary.pretrained:
        from singa_py.job.building.pretrained import starting_values

        job, initial, of_files = starting_values(job, summary.pretrained, declared)
        fingerprints |= of_files
        init_from, origins = None, []
    elif branch and not branch.needs_given_values:
        initial, init_from, origins = {}, init_from_of(job, declared, {}), []
    elif stand_in and stand_in.fits(declared):
        initial, init_from = stand_in.copy.tensors, stand_in.copy.init_from
        origins = [f"init_from: {stand_in.gone} is gone, so the run's own copy is used."]
    else:
        adapted = partial(module.declared_part, job) if module else dict
        initial, origins = initial_tensors(job, summary, absent, adapted)
        initial = module.initial | initial if module else initial
        stand_in, init_from = None, init_from_of(job, declared, initial)
    if init_from and init_from.fingerprint:
        fingerprints["init_from" if job.model.init_from else INITIAL_VALUES] = init_from.fingerprint
    if branch:
        initial = branch.fit(initial, fingerprints)
        branch.forget_rows()
        fingerprints[FINGERPRINT] = branch.parent.fingerprint
        job = msgspec.structs.replace(
            job, train=msgspec.structs.replace(job.train, branch_from=branch.name)
        )
        origins = [f"a branch of {branch.name}", *(f"branch: {x}" for x in branch.remarks)]
    frozen = FrozenTensors(job.seed, declared, initial, init_from)
    record = resolved(job, steps=steps, grain=grain, fingerprints=fingerprints)
    remarks = [*job.origin.notices, *summary.remarks, *origins, *absent.describe()]
    return TrainingSpec(
        job,
        summary,
        batches,
        steps,
        grain,
        initial,
        frozen,
        stand_in,
        record,
        remarks,
        module=module,
        branch=branch,
    )


def _result_fields(job: Job, train: Dataset, facts: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if (scaling := train.scaling) is not None:
        fields["normalize"] = {"shift": scaling.shift.tolist(), "scale": scaling.scale.tolist()}
    if job.data.format == "text":
        fields["vocabulary"] = facts["vocabulary"]
    return fields


def _check_validated_rules(job: Job, summary: Summary) -> None:
    schedule = job.updater.schedule
    rules = {
        "train.early_stopping": job.train.early_stopping,
        "updater.schedule": schedule if isinstance(schedule, Plateau) else None,
    }
    for key, rule in rules.items():
        if rule and "validation" not in summary.sizes:
            raise job.origin.error(
                key,
                "needs a validation set, as choosing by the test set would spoil it. "
                "Add data.validation or data.validation_share.",
            )
        if rule and rule.metric not in (known := summary.metric_layout.metric_names):
            problem = f"this model has no metric {rule.metric!r}. Use one of {known}."
            raise job.origin.error(f"{key}.metric", problem)
