"""Finds every kernel that singa-py defines."""

import gc
import importlib
import pkgutil

import singa_py.kernels
from singa_py.kernels.runtime.compiler import Kernel


def defined_kernels():
    for module in pkgutil.walk_packages(singa_py.kernels.__path__, "singa_py.kernels."):
        if not module.name.endswith("numba_types") and ".gpu." not in module.name:
            importlib.import_module(module.name)
    importlib.import_module("singa_py.kernels.gpu.product")
    importlib.import_module("singa_py.job")
    gc.unfreeze()  # a command that ran in this process froze its objects, which hides them
    found = [x for x in gc.get_objects() if type(x) is Kernel and _is_ours(x._body)]
    return sorted(found, key=lambda kernel: kernel.name)


def _is_ours(body):
    """Whether the kernel is the product's: tests make kernels from their own formulas too."""
    parts = [body, *(cell.cell_contents for cell in body.__closure__ or ())]
    return all(x.__module__.startswith("singa_py") for x in parts if callable(x))
