"""A few hundred schedules, and proof that they would notice a fault in the protocol."""

import inspect
import textwrap

import pytest

from singa_py.server import links
from singa_py.server.scheduler import scheduler as scheduler
from singa_py.server.shard import shard, store
from singa_py.step import modes
from singa_py.tree import PartialSums
from tests.simulation.schedules import run_schedule

# Each replaces a piece of one method's source.
PLANTED = {
    "a node counts twice": (
        PartialSums.offer,
        "        return\n",
        "        if node in self._held:\n"
        "            self._held[node] = self._add(self._held[node], value, node)\n"
        "        return\n",
    ),
    "a repeated order is obeyed": (
        links.CoordinatorLink.accepts,
        " or number <= self._received",
        "",
    ),
    "a lost order goes unnoticed": (links.CoordinatorLink.expect, "sent > self._received", "False"),
    "lost work is not dealt again": (
        scheduler.Scheduler.watch,
        "now - opened.since > lost_after",
        "False",
    ),
    "rows sent early are not patched": (shard.Shard._commit, "changed |=", "changed &="),
    "an old version is not kept apart": (store.Store._lasting, ".copy()", ""),
    "a resume forgets batches": (
        modes.ArrivalOrder.owed,
        "*self._owed, *(work.step for work in under_way)",
        "",
    ),
}


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_schedules_end_undisturbed(first):
    for seed in range(first, first + 50):
        run_schedule(seed)


@pytest.mark.parametrize("bug", PLANTED)
def test_a_planted_bug_is_caught_with_its_seed(bug, monkeypatch):
    method, right, wrong = PLANTED[bug]
    source, module = textwrap.dedent(inspect.getsource(method)), inspect.getmodule(method)
    assert right in source
    planted = {}
    exec(source.replace(right, wrong), vars(module), planted)
    owner, name = method.__qualname__.split(".")
    monkeypatch.setattr(getattr(module, owner), name, planted[name])
    with pytest.raises(AssertionError, match=r"the schedule of seed \d+ fails"):
        for seed in range(99):
            run_schedule(seed)
