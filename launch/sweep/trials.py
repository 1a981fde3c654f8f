"""From the flags of a sweep to its trials, which are all checked before any of them trains.

A *setting* is one value for each tried key. A *trial* is a setting with one seed and one fold.
"""

import itertools
import math
import re
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from singa_py.errors import JobError
from singa_py.job import Job, load_job
from singa_py.job.spec.overrides import parse_value, split_override
from singa_py.launch.specs import SweepSpec

MOST_TRIALS = 10_000
_LONGEST_NAME = 120
_ONE_PROCESS = ("cluster.workers=1", "cluster.servers=0")


class Trial(NamedTuple):
    name: str
    """Of its run folder. It follows from the values, so a wider sweep finds the same folder."""
    overrides: list[str]


class Setting(NamedTuple):
    values: dict[str, str]
    """By key, as typed."""
    trials: list[Trial]
    job: Job | None
    """None if the values do not go together. Its trials then fail, with the reason."""


def settings_of(sweep: SweepSpec, text: str) -> list[Setting]:
    """Every combination of the tried values, in the order given. `text` is the job file's."""
    tried = _tried_values(sweep)
    count = math.prod(map(len, tried.values())) * sweep.seeds * (sweep.folds or 1)
    if count > MOST_TRIALS:
        raise JobError(f"{count:,} trials is past the limit of {MOST_TRIALS:,}. Try fewer values.")
    folds: list[int | None] = [*range(1, sweep.folds + 1)] if sweep.folds else [None]
    settings, errors = [], {}
    for combination in itertools.product(*tried.values()):
        values = dict(zip(tried, combination, strict=True))
        try:
            first = _trial(sweep, values, None, folds[0])
            job = load_job(Path(sweep.job_file), first.overrides, text)
        except JobError as error:
            job, errors[combination] = None, error
        first_seed = job.seed if job else 0
        # The job's own seed needs no override, and so its folder is the same with more seeds.
        seeds = [None, *range(first_seed + 1, first_seed + sweep.seeds)]
        trials = [_trial(sweep, values, seed, fold) for seed in seeds for fold in folds]
        settings.append(Setting(values, trials, job))
    _refuse_useless_values(settings, errors)
    if count > 1 and any(own.job and own.job.train.snapshot for own in settings):
        raise JobError(
            f"{sweep.job_file}: train.snapshot: every trial would write this one file. Remove it."
        )
    if any(own.job and _ignores_epochs(own.job) for own in settings):
        raise JobError(
            f"{sweep.job_file}: train.epochs would have no effect, because the job has "
            "train.steps. Remove that key, or give the lengths in train.steps."
        )
    return settings


def _ignores_epochs(job: Job) -> bool:
    return bool(job.train.steps) and "train.epochs" in job.origin.overridden


def _tried_values(sweep: SweepSpec) -> dict[str, list[str]]:
    tried: dict[str, list[str]] = {}
    for flag in sweep.tries:
        try:
            key, listed = split_override(flag)
            values = split_values(listed)
            _check_key(key, sweep, tried)
        except ValueError as error:
            raise JobError(f"--try {flag}: {error}") from None
        tried[key] = values
    return tried


def _check_key(key: str, sweep: SweepSpec, tried: dict[str, list[str]]) -> None:
    if key in tried:
        raise ValueError(f"{key} is tried twice. List all its values in one --try.")
    if key.partition(".")[0] == "cluster":
        raise ValueError("the keys of [cluster] never change the result. Try other keys.")
    if (key == "seed" and sweep.seeds > 1) or (key == "data.fold" and sweep.folds):
        raise ValueError("--seeds or --folds sets this key already. Remove one of the two.")


def split_values(listed: str) -> list[str]:
    """Splits at the commas that are outside lists, tables and quotes."""
    values, parsed, unfinished = [], list[object](), list[str]()
    for piece in listed.split(","):
        unfinished.append(piece)
        if not (text := ",".join(unfinished).strip()):
            raise ValueError("a value is empty. Write KEY=A,B with no space after the comma.")
        try:
            value = parse_value(text)
        except ValueError:
            continue
        if any(value == other and type(value) is type(other) for other in parsed):
            raise ValueError(f"the value {text} comes twice. Remove one.")
        values.append(text)
        parsed.append(value)
        unfinished = []
    if unfinished:
        parse_value(",".join(unfinished).strip())  # raises, and says how to write a value
    return values


def _refuse_useless_values(
    settings: Sequence[Setting], errors: dict[tuple[str, ...], JobError]
) -> None:
    """A value that works in no setting is a mistake, as an unknown key is."""
    working = {pair for own in settings if own.job for pair in own.values.items()}
    for combination, error in errors.items():
        if not working or not working.issuperset(zip(settings[0].values, combination, strict=True)):
            raise error


def _trial(sweep: SweepSpec, values: dict[str, str], seed: int | None, fold: int | None) -> Trial:
    changes = [f"{key}={value}" for key, value in values.items()]
    changes += [] if seed is None else [f"seed={seed}"]
    name = _folder_name([*changes, f"fold={fold}of{sweep.folds}"] if fold else changes)
    changes += [f"data.fold=[{fold},{sweep.folds}]"] if fold else []
    return Trial(name, [*sweep.overrides, *changes, *_ONE_PROCESS])


def _folder_name(parts: Sequence[str]) -> str:
    """Safe in a shell and in any file system. A checksum stands for what had to be left out."""
    exact = re.sub(r"\[(\d+)\]", r".\1", ",".join(parts)) or "job"
    safe = re.sub(r"[^a-z0-9_.,=+-]+", "_", exact.lower())[:_LONGEST_NAME]
    is_exact = safe == exact and exact.count(",") == max(0, len(parts) - 1)
    checksum = zlib.crc32(repr(parts).encode(errors="backslashreplace"))
    return exact if is_exact else f"{safe}-{checksum:08x}"
