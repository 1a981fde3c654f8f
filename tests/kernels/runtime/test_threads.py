import threading

import numpy as np
import pytest

from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.runtime.program import Program
from singa_py.kernels.runtime.threads import set_threads
from tests.reference import assert_same_bits, run


def counts_up(calls=300):
    """Each call needs all of the one before it, which other threads wrote."""
    a, b, program = np.zeros(70_000, np.float32), np.zeros(70_000, np.float32), Program()
    for _ in range(calls // 2):
        elementwise.add.into(program, b, np.broadcast_to(a[-1:], b.shape), a)
        elementwise.multiply_add.into(program, a, b, 0.5, 1.0)
    program.run()
    return a.min(), a.max()


@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_call_is_whole_before_the_next_begins(threads):
    set_threads(threads)
    assert counts_up() == (150, 150)


def test_python_threads_may_run_programs_at_the_same_time():
    set_threads(2)
    results = []
    callers = [threading.Thread(target=lambda: results.append(counts_up())) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert results == [(150, 150)] * 3


def test_subnormals_are_kept_when_a_library_flushes_them():
    torch = pytest.importorskip("torch", reason="needs the extra `peers`")
    x, expected = np.full(100_000, 2.0**-126, np.float32), np.full(100_000, 2.0**-128, np.float32)
    set_threads(1)
    assert torch.set_flush_denormal(True)
    try:
        set_threads(2)  # new threads inherit the setting
        ours = run(elementwise.multiply, x, 0.25)
        flushed = x * np.float32(0.25)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(ours, expected)
    assert not flushed.any()  # and the caller got its own setting back
