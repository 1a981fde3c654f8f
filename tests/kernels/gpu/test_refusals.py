"""Each is one message before training. These tests need neither a GPU nor the extra."""

import importlib.util

import pytest

import singa_py
from singa_py.errors import JobError
from singa_py.kernels.runtime import devices
from singa_py.launch.cli.commands import EXAMPLE_JOB
from tests.kernels.gpu.machine import SIMULATED, needs_the_extra


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, "opened", {})

    def message(device="gpu(0)", job=EXAMPLE_JOB):
        with pytest.raises(JobError, match=r"cluster\.device") as refused:
            singa_py.train(job, tmp_path / "run", device=device)
        assert not (tmp_path / "run").exists()
        return str(refused.value)

    return message


@pytest.mark.parametrize("device", ["0", "gpu", "cuda:0", "gpu(-1)", "cpu_pinned(0)", "gpu(0)x"])
def test_no_such_device(refusal, device):
    assert f"{device!r} is no device" in refusal(device)


def test_no_extra(refusal, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x: x != "numba_cuda" and find(x))
    assert "pip install 'singa-py[cuda]', or use the device \"cpu\"." in refusal()


@needs_the_extra
@pytest.mark.parametrize(
    ("status", "words"),
    [
        (None, "no NVIDIA driver was found"),
        ("CUDA_ERROR_NO_DEVICE", "the driver finds no GPU"),
        ("CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "does not start (CUDA_ERROR_SYSTEM_DRIVER_MISMATCH)"),
        ("CUDA_SUCCESS", "driver is too old"),
    ],
)
def test_what_the_driver_says(refusal, monkeypatch, status, words):
    from cuda.bindings import driver

    def start(flags):
        if status is None:
            raise RuntimeError("no libcuda.so.1")
        return (getattr(driver.CUresult, status),)

    monkeypatch.setattr(driver, "cuInit", start)
    monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (driver.CUresult(0), 11080))
    assert words in refusal()


@needs_the_extra
def test_a_count_that_is_no_number(refusal, monkeypatch):
    monkeypatch.setenv(SIMULATED, "yes")
    assert "Set it to a number" in refusal()
