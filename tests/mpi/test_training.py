import json
from contextlib import closing

import pytest

from singa_py.job import Training, load_job
from singa_py.launch.rank.process import load_training, run_process
from singa_py.launch.specs import ProcessSpec, RunSpec
from singa_py.server.runtime import shared_memory
from singa_py.step.footprint import Load
from singa_py.step.layout import Layout
from singa_py.step.protocol import Header
from tests.training.golden import STORED, job_file

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.mark.parametrize(("servers", "may_share"), [(0, True), (0, False), (1, True)])
def test_ranks_share_the_work_and_give_the_bits_of_local_mode(
    servers, may_share, world, tmp_path, monkeypatch
):
    from singa_py.comm.mpi import MpiChannel

    if not may_share:
        monkeypatch.setattr(shared_memory, "try_segment", lambda size: None)
    # Each rank has its own copy of the files, as on hosts that share no disk.
    job = load_job(job_file("images", tmp_path), [f"cluster.servers={servers}"])
    out = tmp_path / "run"
    rank, layout = world.Get_rank(), Layout(world.Get_size() - servers, servers)
    role, number = layout.role(rank)
    first = None if rank else (layout.workers, servers)
    task = ProcessSpec(RunSpec("", [], str(out)), None, role, number, str(rank), first, threads=1)
    with closing(MpiChannel(Header, world)) as channel:
        training = load_training(job, task, channel)
        assert isinstance(training, Training) == (role == "worker")
        assert run_process(training, Load.whole(job), task, channel, lambda _: None) == 0

    assert out.exists() == (world.Get_rank() == 0)
    if out.exists():
        result = json.loads((out / "result.json").read_text())
        local = json.loads(STORED.read_text())["images"]
        assert {key: result[key] for key in local} == local
        grains = json.loads((out / "metrics.jsonl").read_text())["grains"]
        # Twelve epochs, each of three batches of five grains and one of three.
        assert sum(grains) == 12 * 18 and len(grains) == world.Get_size() - servers
        assert all(grains[:5])
