"""Which process imports a job's PyTorch module, and how the others get it."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from singa_py.comm import Channel
from singa_py.job import Job
from singa_py.launch.exits import say
from singa_py.launch.specs import ProcessSpec
from singa_py.server.runtime.module_request import request_module
from singa_py.step.layout import Slot
from singa_py.step.protocol import Header


@contextlib.contextmanager
def with_stored_module(
    job: Job, spec: ProcessSpec, channel: Channel[Header] | None = None
) -> Iterator[tuple[Job, ProcessSpec]]:
    """The job on its stored module, and a spec with which a child finds that module at once.

    The coordinator's command imports it. A process of another command asks the coordinator.
    """
    if not job.model.torch:
        yield job, spec
        return
    from singa_py.job.building.modules.storing import stored

    run, fetch = spec.run, None
    if channel is not None and not spec.coordinates:
        slot = Slot(spec.role, spec.number, spec.slot_id)
        fetch = functools.partial(request_module, channel, slot, job.cluster.timeout, say)
    folder, out = (Path(path) if path else None for path in (run.inputs, run.out))
    with stored(job, folder, out, fetch=fetch) as (job, folder):
        for remark in job.origin.notices if spec.coordinates else ():
            print(remark, flush=True)
        job = replace(job, origin=replace(job.origin, notices=()))
        yield job, spec._replace(run=run._replace(inputs=str(folder)))
