"""Runs a sweep to its end. Its state is in the run folders, so it resumes as its trials do."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import msgspec

from singa_py.columns import aligned, printable
from singa_py.errors import JobError
from singa_py.job import Job
from singa_py.job.spec.load import read_job
from singa_py.launch import cores
from singa_py.launch.exits import STOPPED, Failure
from singa_py.launch.specs import SweepSpec
from singa_py.launch.sweep import table
from singa_py.launch.sweep.pool import SweepStopped, TrialPool, TrialRequest
from singa_py.launch.sweep.scores import Criterion, SettingResult, halving_shares, scores_at
from singa_py.launch.sweep.trials import settings_of
from singa_py.report.page import SweepSummary, page_template, write_report
from singa_py.run import durable
from singa_py.run.files import JOB, LOCK, checksum_of, read_json
from singa_py.run.lock import Lock
from singa_py.tracebacks import in_one_line

RECORD, TABLE, TEXT, REPORT = "sweep.json", "results.csv", "results.txt", "report.html"
_FORMAT = 1
_MOST_REPORTED = 24  # more curves could not be told apart
_NEEDS_VALIDATION = "Add --folds K, or data.validation_share to the job."


class _SweepRecord(msgspec.Struct):
    format: int
    halving: str | None = None
    """With halving, a checksum of all that decides the steps at which trials are compared."""


def sweep(spec: SweepSpec) -> int | Failure:
    text, out = read_job(Path(spec.job_file)), Path(spec.out)
    results = [SettingResult(setting) for setting in settings_of(spec, text)]
    jobs = [result.setting.job for result in results if result.setting.job]
    criterion = Criterion.of(jobs[0], spec.metric)
    if spec.halving and not all(map(_may_validate, jobs)):
        raise JobError(f"--halving chooses by a validation set. {_NEEDS_VALIDATION}")
    granted = cores.granted_cores()
    cores.check_count(Path(spec.job_file), "--threads", spec.threads or 1, granted)
    with ExitStack() as held:
        _open_folder(spec, text, held)
        pool = held.enter_context(TrialPool(spec.job_file, text))
        try:
            finalists = _Rounds(spec, pool, granted).run(results, criterion)
        except SweepStopped:
            return Failure(STOPPED, "stopped by a signal. The same command resumes the sweep.")
        _write_results(out, results, finalists, criterion)
    return 0


def _may_validate(job: Job) -> bool:
    data = job.data
    return bool(data.validation or "validation" in data.shares or job.model.folds or data.python)


def _open_folder(spec: SweepSpec, job_text: str, held: ExitStack) -> None:
    out, halving = Path(spec.out), None
    if spec.halving:
        halving = checksum_of([job_text, repr((spec.tries, spec.overrides))])
    ours = (LOCK, RECORD, RECORD + durable.PARTIAL)
    if (stored := read_json(out / RECORD, _SweepRecord)) is None:
        if out.exists() and any(path.name not in ours for path in out.iterdir()):
            raise JobError(f"{out} holds files, but no sweep. Choose another folder with --out.")
    elif stored.format > _FORMAT:
        raise JobError(f"{out / RECORD} has format {stored.format}. Upgrade singa-py to use it.")
    elif halving not in (None, stored.halving) and any(out.glob(f"*/{JOB}")):
        raise JobError(
            f"{out} holds another sweep, whose trials were not scored at the steps at which "
            "--halving would compare them. Choose another folder with --out."
        )
    durable.make_directory(out)
    Lock(out).refuse_if_in_use(held)
    durable.replace(out / RECORD, msgspec.json.encode(_SweepRecord(_FORMAT, halving)))


class _Rounds:
    """Without halving there is one round. A round ends before the next begins."""

    def __init__(self, spec: SweepSpec, pool: TrialPool, granted: int) -> None:
        self._spec, self._pool, self._granted = spec, pool, granted
        self._has_trained = False
        self._told: set[str] = set()

    def run(self, results: list[SettingResult], criterion: Criterion) -> list[SettingResult]:
        """Returns the settings of the last round."""
        *early, whole = halving_shares(len(results)) if self._spec.halving else [1.0]
        for share in early:
            self._train(results, share)
            if all(result.failures for result in results):
                return results
            if not (ranked := criterion.ranked(results)):
                raise JobError(f"--halving cannot go on. {_why_no_winner(results, criterion)}")
            kept = ranked[: math.ceil(len(results) / 2)]
            results = [result for result in results if result in kept]
        self._train(results, whole)
        return results

    def _train(self, results: Sequence[SettingResult], share: float) -> None:
        trials = [(result, trial) for result in results for trial in result.setting.trials]
        threads = self._spec.threads or cores.default_threads(self._granted, len(trials))
        at_once = min(len(trials), max(1, self._granted // threads))
        threads = cores.threads_within_limit(threads, at_once)
        part = f" to {share:.0%} of their steps" if share < 1 else ""
        _tell(f"training {len(trials)} trial(s){part}, {at_once} at a time on {threads} thread(s)")
        folders = [Path(self._spec.out, trial.name) for _, trial in trials]
        requests = [
            TrialRequest(trial.overrides, str(folder), share, threads)
            for (_, trial), folder in zip(trials, folders, strict=True)
        ]
        for result in results:
            result.share, result.scores = share, {}
        failures: dict[int, Failure] = {}
        for count, (position, outcome) in enumerate(self._pool.train(requests, at_once), 1):
            (result, trial), counter = trials[position], f"[{count}/{len(trials)}]"
            if len(trials) - count < at_once:
                page_template()  # compiling it takes 0.1 s, and a core has just fallen idle
            if isinstance(outcome, Failure):
                why = in_one_line(outcome.message)
                is_new = outcome not in failures.values()
                _tell(f"{counter} {trial.name} failed: {outcome.message if is_new else why}")
                result.failures[trial.name], failures[position] = why, outcome
                continue
            result.scores[trial.name] = scores_at(folders[position], outcome.step)
            self._has_trained = True
            self._tell_new(outcome.remarks)
            _tell(f"{counter} {trial.name}")
        if not self._has_trained:
            raise _AllFailed(failures[0])

    def _tell_new(self, remarks: str) -> None:
        """Most remarks are the same for all trials, but a setting may have its own warning."""
        for remark in remarks.splitlines():
            if remark not in self._told:
                self._told.add(remark)
                _tell(remark)


class _AllFailed(JobError):
    def __init__(self, first: Failure) -> None:
        super().__init__(f"every trial failed. The first: {first.message}")
        self.status = first.status


def _why_no_winner(results: Sequence[SettingResult], criterion: Criterion) -> str:
    if all(result.failures for result in results):
        return "Every setting that could have won has a trial that failed."
    scored = [own.get("validation", {}) for result in results for own in result.scores.values()]
    if not (metrics := sorted({metric for own in scored for metric in own} - {"count"})):
        return f"There is no validation set, and the test set must not choose. {_NEEDS_VALIDATION}"
    if criterion.metric not in metrics:
        return f"The trials have no {criterion.metric}. Give --metric one of {', '.join(metrics)}."
    return f"No setting has a validation {criterion.metric} for all its trials."


def _write_results(
    out: Path, results: list[SettingResult], finalists: list[SettingResult], criterion: Criterion
) -> None:
    ranked = criterion.ranked(finalists)
    if winner := next(iter(ranked), None):
        values = " ".join(f"{key}={value}" for key, value in winner.setting.values.items())
        folder = winner.setting.trials[0].name
        lines = [f"Best by validation {criterion.metric}: {values or 'the job'}, as in {folder}"]
    else:
        lines = [f"No winner is named. {_why_no_winner(finalists, criterion)}"]
    if winner and criterion.metric == "loss" and _losses_differ(results):
        lines.append("The settings have different losses, so choose by another --metric.")
    if len({tuple(result.values("validation", "count")) for result in ranked}) > 1:
        lines.append("The settings have different validation sets, so their scores may mislead.")
    for result in results:
        lines += [f"{name} failed: {why}" for name, why in sorted(result.failures.items())]
    rows = table.shown_rows(results, winner)
    keys = len(results[0].setting.values)
    text = "\n".join([*aligned(rows, set(range(keys, len(rows[0]) - 1))), "", *lines])
    for name, content in {TEXT: f"{text}\n", TABLE: table.csv_text(results, winner)}.items():
        durable.replace(out / name, content.encode(errors="backslashreplace"))
    _tell(f"\n{text}")
    trained = [name for result in dict.fromkeys([*ranked, *results]) for name in _trained(result)]
    if len(trained) > _MOST_REPORTED:
        lines.append(f"Of the {len(trained):,} trials, {_MOST_REPORTED} are shown below.")
    shown = [out / name for name in trained[:_MOST_REPORTED]]
    write_report(shown, out / REPORT, sweep=SweepSummary(str(out), rows, lines))
    _tell(f"wrote {TEXT}, {TABLE} and {REPORT} in {out}")


def _losses_differ(results: Sequence[SettingResult]) -> bool:
    jobs = [result.setting.job for result in results if result.setting.job]
    return any(job.model.loss != jobs[0].model.loss for job in jobs)


def _trained(result: SettingResult) -> list[str]:
    return [trial.name for trial in result.setting.trials if trial.name in result.scores]


def _tell(text: str) -> None:
    print("\n".join(map(printable, text.split("\n"))), flush=True)
