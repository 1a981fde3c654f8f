"""What the driver would be asked, with its functions replaced."""

import ctypes

import pytest

from singa_py.errors import RunError
from singa_py.kernels import backends
from singa_py.kernels.pointwise import sums
from singa_py.kernels.runtime import devices
from tests.kernels.gpu.machine import needs_the_extra

pytestmark = needs_the_extra


@pytest.fixture
def answer(monkeypatch):
    from cuda.bindings import driver as api

    def answer(name, function, status="CUDA_SUCCESS"):
        monkeypatch.setattr(api, name, lambda *x: (getattr(api.CUresult, status), function(*x)))

    monkeypatch.setattr(api, "cuInit", lambda flags: (api.CUresult.CUDA_SUCCESS,))
    monkeypatch.setattr(devices, "opened", {})
    answer("cuDriverGetVersion", lambda: 12040)
    answer("cuDeviceGetCount", lambda: 1)
    answer("cuDeviceGetName", lambda size, device: b"Card\0".ljust(size))
    answer("cuDeviceGetAttribute", lambda *_: 8)  # the compiler knows 8.7, and no 8.8
    for name in "cuDeviceGet", "cuDevicePrimaryCtxRetain", "cuCtxSetCurrent", "cuCtxSynchronize":
        answer(name, lambda *_: None)
    return answer


def test_a_launch_gets_machine_code_its_geometry_and_its_words(answer):
    from singa_py.kernels.gpu.launch_specs import gpu_kernel

    launches = []

    def launch(function, *arguments):
        *geometry, _stream, pointers, _extra = arguments
        places = (ctypes.c_void_p * 7).from_address(pointers)
        launches.append(
            (function, geometry, [ctypes.c_int64.from_address(x).value for x in places])
        )

    answer("cuModuleLoadData", lambda image: ctypes.string_at(image, 4))
    answer("cuModuleGetFunction", lambda module, symbol: (module, symbol))
    answer("cuLaunchKernel", launch)
    driver, words = backends.open_gpu(0).driver, [2**47 + 256, 2**40, 17, 5]
    driver.run([driver.prepare(gpu_kernel(sums._along_rows), 17, words)])
    assert driver.name == "Card"
    # 17 groups of 16 threads, 8 of them in a block.
    assert launches == [
        ((b"\x7fELF", b"sums_along_rows"), [3, 1, 1, 128, 1, 1, 0], [17, 8, 24, *words])
    ]


def test_its_failures_are_plain(answer):
    driver = backends.open_gpu(0).driver
    answer("cuMemAlloc", lambda size: None, "CUDA_ERROR_OUT_OF_MEMORY")
    with pytest.raises(RunError, match="out of memory in taking 1,000 bytes"):
        driver.allocate(1000)
    answer("cuCtxSynchronize", lambda: None, "CUDA_ERROR_ILLEGAL_ADDRESS")
    with pytest.raises(RunError, match="reports CUDA_ERROR_ILLEGAL_ADDRESS in a kernel"):
        driver.run([])


@pytest.mark.parametrize("major", [6, 11, 13])
def test_a_gpu_that_the_compiler_does_not_know(answer, major):
    answer("cuDeviceGetAttribute", lambda which, device: major if "MAJOR" in which.name else 0)
    with pytest.raises(devices.Unavailable, match=f"Card has compute capability {major}.0"):
        backends.open_gpu(0)


def test_a_gpu_that_another_process_holds(answer):
    answer("cuDevicePrimaryCtxRetain", lambda device: None, "CUDA_ERROR_DEVICE_UNAVAILABLE")
    with pytest.raises(devices.Unavailable, match="full or in exclusive mode"):
        backends.open_gpu(0)
