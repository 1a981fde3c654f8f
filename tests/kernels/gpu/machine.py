"""What the tests of the GPU share."""

import gc
import importlib
import importlib.util
import pkgutil

import pytest

import singa_py.kernels
from singa_py.errors import JobError
from singa_py.kernels.runtime.compiler import Kernel

SIMULATED = "SINGA_PY_SIMULATED_GPUS"

needs_the_extra = pytest.mark.skipif(
    not importlib.util.find_spec("numba_cuda"), reason="needs the extra `cuda`"
)


def all_kernels():
    """Those that singa-py defines, by name."""
    for module in pkgutil.walk_packages(singa_py.kernels.__path__, "singa_py.kernels."):
        if not module.name.endswith("numba_types") and ".gpu." not in module.name:
            importlib.import_module(module.name)
    importlib.import_module("singa_py.kernels.gpu.product")
    importlib.import_module("singa_py.job")
    found = [x for x in gc.get_objects() if type(x) is Kernel and _is_ours(x._body)]
    return {kernel.name: kernel for kernel in sorted(found, key=lambda kernel: kernel.name)}


def _is_ours(body):
    """A test's formula makes a kernel too."""
    parts = [body, *(cell.cell_contents for cell in body.__closure__ or ())]
    return all(x.__module__.startswith("singa_py") for x in parts if callable(x))


def gpu_kernels():
    from singa_py.kernels.gpu.launch_specs import gpu_kernel

    found = {}
    for name, kernel in all_kernels().items():
        try:
            found[name] = gpu_kernel(kernel)
        except JobError:
            continue
    return found
