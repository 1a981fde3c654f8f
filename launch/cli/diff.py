"""`singa-py diff`: whether two runs are the same, and if not, where they diverge."""

from collections.abc import Callable, Sequence
from pathlib import Path

from singa_py.errors import JobError
from singa_py.job.spec.identity import identity
from singa_py.run import stored_job
from singa_py.run.comparison import Differences, compare_checkpoints, compare_tensors
from singa_py.run.divergence import find_divergence
from singa_py.run.files import METRICS, TRAIL, Malformed
from singa_py.run.history.parent import FINGERPRINT
from singa_py.run.view import RunView, read_finished

SAME, DIFFERENT, ERROR = 0, 1, JobError.status


def diff(paths: Sequence[Path], say: Callable[[str], None]) -> int:
    """Print the comparison, and return the exit status. "The same" needs equal parameters."""
    a, b = map(RunView, paths)
    # Where a branch began is no difference: its states are compared below.
    old, new = (identity(run.job) | {f"fingerprints.{FINGERPRINT}": None} for run in (a, b))
    jobs = stored_job.differences(old, new, "{} against {}")
    say(f"The jobs differ:\n{jobs.rstrip()}" if jobs else "The jobs are the same.")
    trails, logs = ([path / name for path in paths] for name in (TRAIL, METRICS))
    divergence = find_divergence(trails, logs, by_rounds=a.mode == "local")
    for line in divergence.lines:
        say(line)
    states = _compare_checkpoints(a, b, say)
    last = states.get(max(a.saved, default=0))
    if a.is_finished and b.is_finished:
        last = compare_tensors(*(read_finished(path).tensors for path in paths))
        say(f"Final models: {last.describe()}.")

    if (
        jobs
        or divergence.is_found
        or any(state and state.found for state in (*states.values(), last))
    ):
        say("The runs differ.")
        return DIFFERENT
    if _extent(a) != _extent(b):
        say(f"They agree as far as is known, but {a.path} {_extent(a)} and {b.path} {_extent(b)}.")
        return DIFFERENT
    if last is None or last.unknown:
        raise JobError(
            "No difference was found, but the runs have no parameters that can be compared whole. "
            "Compare them again when both have finished."
        )
    say(f"The runs are the same: each {_extent(a)}.")
    return SAME


def _extent(run: RunView) -> str:
    if run.is_finished:
        return "has finished"
    return f"is saved up to step {max(run.saved):,}" if run.saved else "has no checkpoint"


def _compare_checkpoints(
    a: RunView, b: RunView, say: Callable[[str], None]
) -> dict[int, Differences]:
    """Compare the checkpoints that both runs have kept, up to the first pair that differs."""
    states = {}
    for step in sorted(a.saved.keys() & b.saved.keys()):
        try:
            state = compare_checkpoints(a.checkpoint(step), b.checkpoint(step), a.mode)
        except Malformed as error:
            say(f"Checkpoints of step {step:,}: one is damaged: {error}.")
            continue
        states[step] = state
        say(f"Checkpoints of step {step:,}: {state.describe()}.")
        if state.found:
            break
    return states
