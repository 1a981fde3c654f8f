"""What a run in `model.init_from` knew by name: its classes, columns, categories and characters."""

import reprlib
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from singa_py.column_names import INPUT
from singa_py.data.encoding import Classes, Encoding, Quantity, Target, Targets
from singa_py.data.formats.libsvm import LibsvmEncoding
from singa_py.data.formats.names import places
from singa_py.data.formats.tables.earlier import renamed
from singa_py.data.formats.tables.fields import Field, TableSchema
from singa_py.data.formats.text import TextEncoding
from singa_py.data.loading import Absent, Source
from singa_py.data.normalize import Scaling
from singa_py.errors import JobError
from singa_py.job.building.axes import IDS, NUMBERS, OUTPUT, VALUES, Axes, Parts
from singa_py.job.building.description import Description
from singa_py.job.sources.sources import load_source
from singa_py.job.spec.schema import Job
from singa_py.nn.ensemble import within_member
from singa_py.nn.layer_list import embedding_name
from singa_py.nn.table_layers import QUANTILES
from singa_py.run import files, plain, stored_job
from singa_py.run.history.kept import split_step

Names = Sequence[Hashable]
_STATED_SCALINGS = ("unit", "fixed", "none")
_SPLIT_KEYS = ("holdout", "validation_share", "fold", "stratify", "group", "time")


class Earlier(NamedTuple):
    folder: Path
    description: Description
    job: dict[str, Any]
    """As its folder stores it."""
    is_resplit: bool = False
    """Whether the job has this run's examples, and only holds out other ones."""

    @property
    def normalize(self) -> str:
        return str(self.job.get("data", {}).get("normalize", ""))

    def differs_from(self, other: Description) -> bool:
        """Whether weights mean something else to a model of this description."""
        own = self.description
        fits = [(_names(x, x.encoding), x.scaling, x.encoding.target) for x in (own, other)]
        return fits[0] != fits[1]

    def scaling_remarks(self, job: Job, is_rescaled: bool) -> list[str]:
        """`is_rescaled` is whether the job's inputs are scaled otherwise than by their fit."""
        if (scaling := self.description.scaling) is None:
            return []
        lines, ours, theirs = [], job.data.normalize, self.normalize
        if ours != theirs and {ours, theirs} & {*_STATED_SCALINGS}:
            lines.append(f'{self.folder} had data.normalize = "{theirs}", and this job "{ours}".')
        elif is_rescaled and ours not in _STATED_SCALINGS:
            lines.append(f"the inputs keep the scaling that {self.folder} fitted.")
        if scaling.soft_clip != job.data.soft_clip:
            was = f"data.soft_clip = {scaling.soft_clip}" if scaling.soft_clip else "no soft_clip"
            lines.append(f"{self.folder} had {was}, so its weights get other inputs in this job.")
        return lines


def earlier_run(path: Path) -> Earlier | None:
    """The run that `path` is the folder, the model or a checkpoint of."""
    folder = path.parent if path.name == files.MODEL else path
    if path.parent.name == files.CHECKPOINTS:
        folder = path.parent.parent
    try:
        stored = files.read_json(folder / files.DESCRIPTION, dict) or {}
        if stored.pop("checksum", None) != files.checksum_of(stored):
            return None
        job = stored_job.read(folder / files.JOB) or {}
        return Earlier(folder, msgspec.convert(stored, Description), job)
    except (OSError, msgspec.ValidationError):
        return None


def last_earlier_run(job: Job) -> Earlier | None:
    """The run whose fitted scaling the job keeps. As with tensors, the last one wins."""
    if job.train.branch_from:
        return earlier_run(Path(job.origin.parent or split_step(job.train.branch_from)[0]))
    return next(filter(None, map(earlier_run, map(Path, job.model.initial_paths[::-1]))), None)


def load_after(job: Job, absent: Absent, earlier: Earlier | None) -> tuple[Source, Earlier | None]:
    """The job's data as the earlier run's weights expect it, and the run if it has a say.

    Two fits on parts of the same examples differ only by chance, so then the job's own stands.
    """
    if earlier is None or "by_position" in job.legacy:
        return load_source(job, absent), None
    old = earlier.description
    if not job.train.branch_from and _is_resplit(job, earlier):
        source = load_source(job, absent)
        theirs, ours = old.encoding.target, source.encoding.target
        is_near = not (isinstance(theirs, Quantity) and isinstance(ours, Quantity)) or _is_near(
            theirs.shift, theirs.scale, ours.shift, ours.scale
        )
        if is_near and _names(old, old.encoding) == _names(old, source.encoding):
            return source, earlier._replace(is_resplit=True)
    return load_source(job, absent, old.encoding), earlier


def _is_resplit(job: Job, earlier: Earlier) -> bool:
    """Whether the job's training files give the earlier run's examples under that run's holdout."""
    data, known = earlier.job.get("data", {}), earlier.job.get("fingerprints", {})
    seed, keys = earlier.job.get("seed", 0), {key: data.get(key) for key in _SPLIT_KEYS}
    theirs = replace(job.data, validation=None, test=None, **keys)
    is_split_alike = all(getattr(job.data, key) == value for key, value in keys.items()) and (
        not theirs.shares or seed == job.seed
    )
    # A run that kept another's scaling has not fitted these examples.
    if is_split_alike or "scaling" in known or earlier.normalize != job.data.normalize:
        return False
    try:
        found = load_source(replace(job, seed=seed, data=theirs)).fingerprints
    except JobError:
        return False
    return all(found[split] == known.get(split) for split in ("train", *theirs.shares))


def _is_near(shift: Any, scale: Any, other_shift: Any, other_scale: Any) -> bool:
    """False if chance does not explain the difference, as when one holdout took an outlier."""
    least, most = np.minimum(scale, other_scale), np.maximum(scale, other_scale)
    return bool(np.all((most / 2 <= least) & (abs(shift - other_shift) <= least)))


def kept_scaling(
    job: Job, earlier: Earlier, encoding: Encoding, own: Scaling, dtype: np.dtype[Any]
) -> Scaling:
    """The scaling that the earlier run fitted, and `own` for the inputs that it did not have.

    Returns `own` itself if that changes nothing.
    """
    old, form = earlier.description.scaling, earlier.description.columns.get(INPUT)
    # Bytes and floats are seldom in the same units.
    if old is None or form is None or (form.dtype == "uint8") != (dtype == np.uint8):
        return own
    if job.data.normalize in _STATED_SCALINGS or earlier.normalize in _STATED_SCALINGS:
        return own
    theirs, ours = _values(_spelled_as(earlier.description.encoding, encoding)), _values(encoding)
    kept = old.restore()
    if theirs is not None and ours is not None and theirs != ours:
        found = np.array(places(ours, theirs))
        pairs = zip(kept.spread((len(theirs),)), own.spread((len(ours),)), strict=True)
        shift, scale = (np.where(found < 0, new, known[found]) for known, new in pairs)
    elif (len(kept.shift), kept.by_last_axis) == (len(own.shift), own.by_last_axis) or (
        ours and theirs
    ):
        shift, scale = kept.shift, kept.scale
    else:
        return own
    shift, scale = shift.astype(own.shift.dtype), scale.astype(own.scale.dtype)
    if (shift == own.shift).all() and (scale == own.scale).all():
        return own
    if earlier.is_resplit and _is_near(shift, scale, own.shift, own.scale):
        return own
    return own._replace(shift=shift, scale=scale)


def kept_quantiles(
    earlier: Earlier, encoding: Encoding, width: int, points: int
) -> dict[int, np.ndarray]:
    """Those that the earlier run fitted, by the position of their number in the job's x."""
    old = earlier.description
    positions, quantiles = plain.unpack(old.facts).get(QUANTILES, ([], None))
    if not positions or quantiles.shape[1] != points:
        return {}
    theirs, ours = _values(_spelled_as(old.encoding, encoding)), _values(encoding)
    found = range(width) if theirs is None or ours is None else places(ours, theirs)
    by_position = dict(zip(positions, quantiles, strict=True))
    return {at: by_position[was] for at, was in enumerate(found) if was in by_position}


def has_names(description: Description) -> bool:
    return bool(_names(description, description.encoding))


class Match(NamedTuple):
    """How an axis of a stored tensor becomes that of the model's."""

    axis: int
    places: np.ndarray
    """For each of the model's places, the stored one, or -1."""
    weighs_inputs: bool
    sign: int = 1


class Matching:
    """The names of an earlier run's data against those of the job's."""

    def __init__(self, old: Description, new: Description, axes: Axes) -> None:
        encoding = _spelled_as(old.encoding, new.encoding)
        self._old, self._new, self._axes = _names(old, encoding), _names(new, new.encoding), axes
        self._differing = [x for x in self._new if self._old.get(x, self._new[x]) != self._new[x]]
        self._has_classes = isinstance(new.encoding.target, Classes)
        kept = {field.name for field in _joined(new, new.encoding)}
        self._renames: dict[str, str | None] = {}
        """The model's name for each embedding that the run added. None if its column is gone."""
        for was, now in zip(_joined(old, old.encoding), _joined(old, encoding), strict=True):
            name = f"{embedding_name(now.key)}.weight" if now.name in kept else None
            self._renames[f"{embedding_name(was.key)}.weight"] = name

    @property
    def is_by_position(self) -> bool:
        """Whether some names differ, and the model does not show which weights are theirs."""
        traced = {x for axes in self._axes.values() for _, parts in axes for x, _ in parts}
        return any(x not in traced and not x.startswith(NUMBERS) for x in self._differing)

    def renamed(self, tensors: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        found = {}
        for stored, tensor in tensors.items():
            member, old = within_member(stored)
            if name := self._renames.get(old, old):
                found[member + name] = tensor
        return found

    def matches(self, name: str, shape: tuple[int, ...]) -> list[Match]:
        """The axes to rearrange, of the stored tensor of this `shape`."""
        found = []
        for axis, parts in self._axes.get(name, ()):
            meanings = [meaning for meaning, _ in parts]
            if len(shape) < -axis or not set(meanings) & set(self._differing):
                continue
            if parts == [(OUTPUT, 1)] and shape[axis] == 1 and self._has_classes:
                found.append(self._of_one_score(axis))
                continue
            ours = self._along(parts, self._new, sum(length for _, length in parts))
            theirs = self._along(parts, self._old, shape[axis])
            weighs_inputs = len(shape) > 1 and VALUES in meanings and axis == -1
            found.append(Match(axis, np.array(places(ours, theirs)), weighs_inputs))
        return found

    def _of_one_score(self, axis: int) -> Match:
        """One score stands for the second of two classes, and its negative for the first."""
        first, second = places(self._new[OUTPUT], self._old[OUTPUT])[:2]
        is_swapped = first == 1 or second == 0
        scored = [x for x, axes in self._axes.items() if any(p == [(OUTPUT, 1)] for _, p in axes)]
        # Only a lone weight and its bias can be negated, as two layers' signs would cancel.
        is_known = max(first, second) >= 0 and not (is_swapped and len(scored) > 2)
        return Match(axis, np.array([0 if is_known else -1]), False, -1 if is_swapped else 1)

    def _along(self, parts: Parts, names: dict[str, Names], size: int) -> Names:
        """A name for each place of an axis. A spare place, which no data names, has its number."""
        along: list[Hashable] = []
        for number, (meaning, length) in enumerate(parts):
            own = names[meaning] if meaning in self._differing else ()
            if len(parts) == 1:
                length = size
            elif meaning.startswith((VALUES, NUMBERS)) and own:
                length = len(own)
            filled = [*own[:length], *((None, at) for at in range(len(own), length))]
            along += filled if len(parts) == 1 else [(number, name) for name in filled]
        return along if len(along) == size else [object() for _ in range(size)]

    def remarks(self, offered: Sequence[str]) -> list[str]:
        """What is new and what is gone, as far as it concerns the `offered` tensors."""

        def meanings_of(tensors: Sequence[str]) -> set[str]:
            return {x for name in tensors for _, own in self._axes.get(name, ()) for x, _ in own}

        lines, traced, used = [], meanings_of([*self._axes]), meanings_of(offered)
        # The embedded numbers are among the inputs, which have their own remark.
        for meaning in (x for x in self._differing if not x.startswith(NUMBERS)):
            what = {VALUES: "inputs", OUTPUT: "targets"}.get(meaning, meaning)
            ours, theirs = self._new[meaning], self._old[meaning]
            if meaning not in traced:
                lines.append(
                    f"its {what} differ from this data's, and the model does not show which "
                    "weights are theirs. They are matched by position, which may be wrong."
                )
            elif meaning in used:
                new, gone = _lacking(ours, theirs), _lacking(theirs, ours)
                line = f"the {what} are matched by name."
                line += f" New, and starting fresh: {reprlib.repr(new)}." if new else ""
                line += f" Not in this data: {reprlib.repr(gone)}." if gone else ""
                lines.append(line)
        return lines


def _lacking(names: Names, among: Names) -> list[str]:
    lacking = [name for name, at in zip(names, places(names, among), strict=True) if at < 0]
    return list(dict.fromkeys(map(_shown, lacking)))


def _shown(name: Hashable) -> str:
    match name:
        case bytes(character):
            return character.decode()
        case (column, str(category)):
            return f"{column}={category}"
        case (column, *_):
            return str(column)
    return str(name)


def _spelled_as(old: Encoding, new: Encoding) -> Encoding:
    if isinstance(old, TableSchema) and isinstance(new, TableSchema):
        return renamed(old, new)
    return old


def _names(description: Description, encoding: Encoding) -> dict[str, Names]:
    """The names along each kind of axis for which the data has any."""
    names: dict[str, Names] = {}
    if isinstance(encoding, TextEncoding):
        # As bytes, characters match only exactly.
        characters = [character.encode() for character in encoding.vocabulary]
        return {f"{IDS}{INPUT}": characters, OUTPUT: characters}
    if (values := _values(encoding)) is not None:
        names[VALUES] = values
        names |= _embedded_numbers(description, values)
    if isinstance(encoding.target, Classes):
        names[OUTPUT] = encoding.target.labels
    if isinstance(encoding, TableSchema):
        units = [
            (x.name, None, at) for x in _joined(description, encoding) for at in range(x.units or 0)
        ]
        names[VALUES] = [*names[VALUES], *units]
        names |= {
            f"{IDS}{field.key}": [None, *map(str, field.id_names)] for field in encoding.embedded
        }
        if isinstance(encoding.target, Quantity):
            names[OUTPUT] = [(encoding.target_field.name,)]
    if isinstance(encoding.target, Targets):
        names[OUTPUT] = [name for target in encoding.target.each for name in _outputs(target)]
    return names


def _outputs(target: Target) -> Names:
    if isinstance(target.meaning, Classes):  # a lone score is that of the second class
        return [(target.name, label) for label in target.meaning.labels[-target.outputs :]]
    return [(target.name,)]


def _embedded_numbers(description: Description, values: Names) -> dict[str, Names]:
    """The names along the weights of piecewise_linear layers, and along their embeddings."""
    layers = [x for x in description.model.get("layers", ()) if x["type"] == "piecewise_linear"]
    if not layers:
        return {}
    positions, _ = plain.unpack(description.facts)[QUANTILES]
    return {
        f"{NUMBERS}{times}": [(values[at], unit) for at in positions for unit in range(times)]
        for times in (1, *(layer["units"] for layer in layers))
    }


def _values(encoding: Encoding) -> Names | None:
    """A name for each value of x."""
    if isinstance(encoding, LibsvmEncoding):
        return range(encoding.first_index, encoding.first_index + encoding.features)
    if not isinstance(encoding, TableSchema):
        return None
    names: list[Hashable] = []
    for field in encoding.inputs:
        # The weights of a part that never varied are untrained, so it is not the part that does.
        parts = [(field.kind, at, at in field.constant_parts) for at in range(len(field.means))]
        names += [(field.name, *part) for part in parts]
        names += [(f"gaps in {field.name}",)] * field.has_flag
        names += [(field.name, category) for category in field.categories if not field.units]
    return names


def _joined(description: Description, encoding: Encoding) -> list[Field]:
    """The columns whose embeddings a list of layers adds by itself, and joins to x."""
    layers = description.model.get("layers")
    if not layers or not isinstance(encoding, TableSchema):
        return []
    read = {name for layer in layers for name in layer.get("inputs", ())}
    return [field for field in encoding.embedded if field.key not in read]
