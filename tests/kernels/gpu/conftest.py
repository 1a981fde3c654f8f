import pytest

from singa_py.kernels.runtime import devices
from tests.kernels.gpu.machine import SIMULATED


@pytest.fixture
def simulated(monkeypatch):
    """Two simulated GPUs, which no other test has used."""
    monkeypatch.setenv(SIMULATED, "2")
    monkeypatch.setattr(devices, "opened", {})
