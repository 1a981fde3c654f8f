"""What the tests of the GPU share."""

import importlib.util

import pytest

from singa_py.errors import JobError
from tests.kernels.registry import defined_kernels

SIMULATED = "SINGA_PY_SIMULATED_GPUS"

needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs the extra `cuda`"
)


def all_kernels():
    return {kernel.name: kernel for kernel in defined_kernels()}


def gpu_kernels():
    from singa_py.kernels.gpu.launch_specs import gpu_kernel

    found = {}
    for name, kernel in all_kernels().items():
        try:
            found[name] = gpu_kernel(kernel)
        except JobError:
            continue
    return found
