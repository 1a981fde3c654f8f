"""A few hundred schedules, and proof that they would notice a fault in the protocol."""

import inspect
import re
import sys
import textwrap
import traceback
from collections import Counter
from typing import NamedTuple

import pytest

from singa_py.server.links import CoordinatorLink
from singa_py.server.runtime.shared_memory import SharedMemoryCollective
from singa_py.server.scheduler.scheduler import Scheduler
from singa_py.server.shard.shard import Shard
from singa_py.server.shard.store import Store
from singa_py.step.modes import ArrivalOrder
from singa_py.tree import PartialSums
from tests.simulation.schedules import SHARED_MEMORY, run_schedule


class Bug(NamedTuple):
    """Replaces a piece of one method's source."""

    method: object
    right: str
    wrong: str
    symptom: str
    """How a schedule must fail. Any other failure could be a mistake in planting the bug."""
    mode: str = "sync"


DIFFERS, HANGS = r"AssertionError: the result differs", r"Hang: at step \d+"
MISCOUNTS = r"AssertionError: a grain did not count once"
HAS_STEPPED = "shared.decision.any()"  # before that, empty buffers would only cause a crash
PLANTED = {
    "a subtree counts twice": Bug(
        PartialSums.offer,
        "        return\n",
        "        if node in self._held:\n"
        "            self._held[node] = self._add(self._held[node], value)\n"
        "        return\n",
        MISCOUNTS,
    ),
    "a repeated message is obeyed": Bug(
        CoordinatorLink.accepts,
        " or number <= self._received",
        "",
        r"KeyError: \d+ in (Session.handle|Shard._commit)",  # work that is closed already
    ),
    "a lost message goes unnoticed": Bug(
        CoordinatorLink.expect, "sent > self._received", "False", HANGS, SHARED_MEMORY
    ),
    "lost work is not assigned again": Bug(
        Scheduler.watch, "now - opened.since > lost_after", "False", HANGS
    ),
    "rows sent early are not patched": Bug(
        Shard._patch_early_pulls, "changed |=", "changed &=", DIFFERS
    ),
    "an old version is not kept apart": Bug(Store._copied_dense, ".copy()", "", DIFFERS, "stale"),
    "a resume forgets batches": Bug(
        ArrivalOrder.owed,
        "*self._owed, *(work.step for work in in_flight)",
        "",
        r"AssertionError: a batch did not count once",
        "async",
    ),
    "a worker reads weights that are being updated": Bug(
        SharedMemoryCollective.reduce,
        "self._wait_for(self._everyone)  # to have updated",
        "self._wait_for(0)  #",
        DIFFERS,
        SHARED_MEMORY,
    ),
    "a worker adds gradients that are not there yet": Bug(
        SharedMemoryCollective.reduce,
        "self._wait_for(self._everyone)  # to have computed",
        f"self._wait_for(1 if {HAS_STEPPED} else self._everyone)  #",
        MISCOUNTS,
        SHARED_MEMORY,
    ),
    "the norm misses a shard": Bug(
        SharedMemoryCollective.agree,
        "self._wait_for(self._senders)",
        f"self._wait_for(0 if {HAS_STEPPED} else self._senders)",
        DIFFERS,
        SHARED_MEMORY,
    ),
}


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_schedules_end_undisturbed(first):
    seen = sum(map(run_schedule, range(first, first + 50)), Counter())
    assert seen["crash"] > 10
    assert seen["schedules with bursts"] >= 10 or sys.platform != "linux"


@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_bug_is_caught_for_its_own_reason(name, monkeypatch):
    method, right, wrong, symptom, mode = PLANTED[name]
    source, module = textwrap.dedent(inspect.getsource(method)), inspect.getmodule(method)
    assert source.count(right) == 1
    owner, attribute = method.__qualname__.split(".")
    if mode == SHARED_MEMORY and sys.platform != "linux":
        pytest.skip("only Linux shares memory")
    planted = {}
    exec(source.replace(right, wrong), vars(module), planted)
    monkeypatch.setattr(getattr(module, owner), attribute, planted[attribute])
    with pytest.raises(AssertionError, match=r"the schedule of seed \d+ fails") as raised:
        for seed in range(99):
            run_schedule(seed, mode)
    assert re.match(symptom, describe(raised.value.__cause__)), describe(raised.value.__cause__)


def describe(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return f"{type(error).__name__}: {error} in {frame.f_code.co_qualname}"
