"""The calls to NVIDIA's driver. All go to the default stream, so they run in order."""

import importlib.metadata
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from cuda.bindings import driver as api
from cuda.bindings import nvrtc

from singa_py.errors import RunError
from singa_py.kernels.gpu.launch_specs import GpuKernel
from singa_py.kernels.runtime import Kernel, cache, ceil_div
from singa_py.kernels.runtime.compiler import address
from singa_py.kernels.runtime.devices import NoRoom, Unavailable

_OLDEST_DRIVER, _OLDEST_MAJOR = 12000, 7
_MOST_BLOCKS = 2**31 - 1
_Result, _Attribute = api.CUresult, api.CUdevice_attribute


def _checked(returned: tuple[Any, ...], what: str) -> Any:
    if returned[0] == _Result.CUDA_ERROR_OUT_OF_MEMORY:
        raise NoRoom(what)
    if returned[0] != _Result.CUDA_SUCCESS:
        raise RunError(f"the GPU's driver reports {returned[0].name} in {what}.")
    return returned[-1]


def count_gpus() -> int:
    try:
        (status,) = api.cuInit(0)
    except RuntimeError:
        raise Unavailable("no NVIDIA driver was found. Install one for CUDA 12 or later") from None
    if status == _Result.CUDA_ERROR_NO_DEVICE:
        return 0
    if status != _Result.CUDA_SUCCESS:
        raise Unavailable(f"NVIDIA's driver does not start ({status.name}). See nvidia-smi")
    if _checked(api.cuDriverGetVersion(), "giving its version") < _OLDEST_DRIVER:
        raise Unavailable("NVIDIA's driver is too old. Install one for CUDA 12 or later")
    return int(_checked(api.cuDeviceGetCount(), "counting the GPUs"))


def _target(name: str, major: int, minor: int) -> tuple[int, int]:
    """The compute capability to compile for. Machine code also runs on later minor versions."""
    known = [divmod(int(x), 10) for x in nvrtc.nvrtcGetSupportedArchs()[1]]
    known = [x for x in known if x[0] >= _OLDEST_MAJOR]
    if not (fitting := [x for x in known if (major, 0) <= x <= (major, minor)]):
        majors = ", ".join(dict.fromkeys(f"{x[0]}.x" for x in known))
        raise Unavailable(f"{name} has compute capability {major}.{minor}. Choose one of {majors}")
    return max(fitting)


class Driver:
    def __init__(self, number: int) -> None:
        what = f"opening gpu({number})"
        device = _checked(api.cuDeviceGet(number), what)
        self.name = _checked(api.cuDeviceGetName(256, device), what).partition(b"\0")[0].decode()
        major, minor = (
            _checked(api.cuDeviceGetAttribute(attribute, device), what)
            for attribute in (
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                _Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        self._capability = _target(self.name, major, minor)
        # The cache's own fingerprint covers neither the GPU nor its compiler.
        version = importlib.metadata.version("numba-cuda")
        self._cache_suffix = "sm_{}{}.{}".format(*self._capability, version)
        status, self._context = api.cuDevicePrimaryCtxRetain(device)
        if status != _Result.CUDA_SUCCESS:
            raise Unavailable(
                f"{self.name} takes no further process ({status.name}). See in nvidia-smi whether "
                "it is full or in exclusive mode"
            )
        self._functions: dict[GpuKernel, Any] = {}

    def _call(self, what: str, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call the driver. The context is set first, because it is thread-local."""
        _checked(api.cuCtxSetCurrent(self._context), what)
        return _checked(function(*arguments), what)

    def free_bytes(self) -> int:
        return int(self._call("measuring its memory", lambda: api.cuMemGetInfo()[:2]))

    def allocate(self, size: int) -> int:
        return int(self._call(f"taking {size:,} bytes", api.cuMemAlloc, size))

    def allocate_managed(self, size: int) -> int:
        """Unified memory: one address for the CPU and the GPU. The driver migrates its pages."""
        everywhere = api.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL.value
        return int(self._call(f"taking {size:,} bytes", api.cuMemAllocManaged, size, everywhere))

    def allocate_pinned(self, size: int) -> int:
        portable = api.CU_MEMHOSTALLOC_PORTABLE
        return int(self._call(f"pinning {size:,} bytes", api.cuMemHostAlloc, size, portable))

    def free(self, start: int) -> None:
        """Errors are ignored: the garbage collector may call this after a reported failure."""
        api.cuCtxPushCurrent(self._context)
        api.cuMemFree(start)
        api.cuCtxPopCurrent()

    def free_pinned(self, start: int) -> None:
        api.cuCtxPushCurrent(self._context)
        api.cuMemFreeHost(start)
        api.cuCtxPopCurrent()

    def upload(self, target: int, pinned: int, size: int) -> None:
        self._call("a copy to the GPU", api.cuMemcpyHtoD, target, pinned, size)

    def download(self, pinned: int, source: int, size: int) -> None:
        self._call("a copy from the GPU", api.cuMemcpyDtoH, pinned, source, size)

    def prepare(self, kernel: GpuKernel, items: int, words: list[int]) -> Callable[[], None]:
        groups_in_block = kernel.threads_in_block // kernel.group_size
        blocks = min(_MOST_BLOCKS, ceil_div(items, groups_in_block))
        values = np.array([items, groups_in_block, blocks * groups_in_block, *words], np.int64)
        geometry = blocks, 1, 1, kernel.threads_in_block, 1, 1, 0
        pointers = address(values) + 8 * np.arange(len(values))
        arguments = self._function(kernel), *geometry, api.CUstream(0), address(pointers), 0

        def launch(kept_alive: object = (values, pointers)) -> None:
            _checked(api.cuLaunchKernel(*arguments), kernel.name)

        return launch

    def run(self, launches: list[Callable[[], None]]) -> None:
        """Launch the kernels and wait for them to finish."""
        _checked(api.cuCtxSetCurrent(self._context), "a kernel")
        for launch in launches:
            launch()
        _checked(api.cuCtxSynchronize(), "a kernel")

    def _function(self, kernel: GpuKernel) -> Any:
        if kernel not in self._functions:
            began, what = time.perf_counter(), f"loading {kernel.name}"
            name = f"{kernel.name}.{self._cache_suffix}"
            code = np.frombuffer(cache.cached(name, lambda: self._compile(kernel)), np.uint8).copy()
            module = self._call(what, api.cuModuleLoadData, address(code))
            symbol = kernel.symbol.encode()
            self._functions[kernel] = self._call(what, api.cuModuleGetFunction, module, symbol)
            Kernel.loading_seconds += time.perf_counter() - began
        return self._functions[kernel]

    def _compile(self, kernel: GpuKernel) -> bytes:
        from singa_py.kernels.gpu.compiler import cubin, llvm_modules, ptx

        Kernel.announce_compiling()
        capability = self._capability
        return cubin(ptx(llvm_modules(kernel, capability), capability), capability)
