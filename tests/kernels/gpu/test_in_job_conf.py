import pytest

from singa_py.job import load_job
from singa_py.launch.cli.inspection import check
from tests.jobconf.confs import RBM
from tests.kernels.gpu.machine import SIMULATED, needs_the_extra


@pytest.fixture
def conf(tmp_path):
    (path := tmp_path / "job.conf").write_text(f"gpu: 1 gpu: 0\n{RBM}")
    return path


@needs_the_extra
def test_the_first_gpu_is_the_device(conf, simulated):
    assert load_job(conf).cluster.device == "gpu(1)"
    assert load_job(conf, ["cluster.device=cpu"]).cluster.gpu is None
    assert "gpu: the workers share the first" in check(conf, [])


def test_with_no_gpu_there_is_a_notice(conf, monkeypatch):
    monkeypatch.setenv(SIMULATED, "0")
    assert load_job(conf).cluster.device == "cpu"
    assert "gpu: training on the CPU instead, as the " in check(conf, [])
