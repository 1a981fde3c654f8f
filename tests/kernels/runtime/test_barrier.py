import sys

import numpy as np
import pytest

from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.atomics import APART
from singa_py.kernels.runtime.barrier import Barrier
from singa_py.kernels.runtime.program import Program


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares memory")
def test_a_program_stops_at_a_shut_barrier_and_resumes_there():
    counts, passed = np.zeros((2, APART), np.int64), np.zeros(1, np.float32)
    barrier, program = Barrier(counts, 0), Program()
    for _ in range(2):
        barrier.append(program, 2)
        elementwise.add.into(program, passed, passed, 1.0)
    for arrivals_of_the_other in (0, 0, 1, 1, 2):
        counts[1, 0] = arrivals_of_the_other
        program.run_until(program.position, barrier.stopped_at)
        assert passed[0] == arrivals_of_the_other
        assert counts[0, 0] == min(2, arrivals_of_the_other + 1)
        assert bool(barrier.stopped_at) == (arrivals_of_the_other < 2)
    assert barrier.take_seconds() > 0 and barrier.take_seconds() == 0
