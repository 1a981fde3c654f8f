from hypothesis import given
from hypothesis import strategies as st

from singa_py.step.protocol import Task, Work
from singa_py.step.task_ranges import outlines, to_ranges
from singa_py.tree import Span
from tests.simulation.jobs import tiny_job

WORKS = Work(0, 0, 0, 0, 9), Work(1, 0, 0, 0, 9, evaluate="validation")
SMALL = st.integers(0, 3)


def task(number, work, worker_id, group, has_state=False):
    return Task(number, work, "peer", worker_id, Span(group, group + 1), has_state=has_state)


@given(st.lists(st.tuples(st.booleans(), st.sampled_from(WORKS), SMALL, SMALL, st.booleans())))
def test_ranges_give_back_every_task(rows):
    tasks, number = [], 0
    for skips, *fields in rows:
        number += 1 + skips
        tasks.append(task(number, *fields))
    ranges = to_ranges(tiny_job("dense", "local").job, tasks)
    assert [(each.work, *outline) for each in ranges for outline in outlines(each)] == [
        (x.work, x.number, x.worker_id, None if x.has_state or x.work.evaluate else x.span.start)
        for x in tasks
    ]


def test_workers_and_groups_at_equal_distances_are_one_range():
    tasks = [task(5 + i, WORKS[0], 2 * i, 3 * i) for i in range(100)]
    assert len(to_ranges(tiny_job("dense", "local").job, tasks)) == 1
