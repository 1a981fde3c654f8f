"""What every shard must know of a list of tasks, in a form whose size does not grow with it.

The scheduler numbers tasks in the order of their workers' ids, so a step is usually one range.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from singa_py.job import Job
from singa_py.step.modes import is_round
from singa_py.step.protocol import Task, TaskRange, Work


class TaskOutline(NamedTuple):
    number: int
    worker_id: int
    group: int | None
    """The group whose updater state the worker needs too."""


def to_ranges(job: Job, tasks: Sequence[Task]) -> list[TaskRange]:
    ranges: list[TaskRange] = []
    start = 0
    while start < len(tasks):
        work, first = _shared_work(tasks[start]), _outline(job, tasks[start])
        last, stop = first, start + 1
        strides: tuple[int, int] | None = None
        while stop < len(tasks) and _shared_work(tasks[stop]) == work:
            following = _outline(job, tasks[stop])
            found = _strides(last, following)
            if found is None or found != (strides or found):
                break
            last, strides, stop = following, found, stop + 1
        ranges.append(TaskRange(work, stop - start, *first, *(strides or (0, 0))))
        start = stop
    return ranges


def outlines(tasks: TaskRange) -> Iterator[TaskOutline]:
    for i in range(tasks.count):
        group = None if tasks.group is None else tasks.group + i * tasks.group_stride
        yield TaskOutline(tasks.number + i, tasks.worker_id + i * tasks.worker_stride, group)


def _shared_work(task: Task) -> Work:
    """Each repeat in an audit is work of its own, but shards know all by the audited work."""
    work = task.work
    return work if work.repeats is None else replace(work, number=work.repeats)


def _outline(job: Job, task: Task) -> TaskOutline:
    needs_state = is_round(job, task.work) and not task.has_state
    return TaskOutline(task.number, task.worker_id, task.span.start if needs_state else None)


def _strides(last: TaskOutline, following: TaskOutline) -> tuple[int, int] | None:
    """From one task to the next, in worker ids and in groups. None if no range can hold both."""
    if following.number != last.number + 1 or (last.group is None) != (following.group is None):
        return None
    return following.worker_id - last.worker_id, (following.group or 0) - (last.group or 0)
