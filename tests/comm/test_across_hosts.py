import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from benchmarks.harness.hosts import HostsUnavailable, make_hosts
from singa_py.comm.keys import make_key
from tests.comm.contract import sample_arrays

ROOT = Path(__file__).parents[2]
EXCHANGE = [sys.executable, "-m", "tests.comm.exchange", "3"]


@pytest.fixture
def hosts():
    with ExitStack() as stack:
        try:
            made = stack.enter_context(make_hosts(3))
        except HostsUnavailable as reason:
            pytest.skip(str(reason))
        yield made


def names_after_exchange(hosts, folder):
    facts = [json.loads((folder / f"{host.name}.json").read_text()) for host in hosts]
    assert len({fact["node"] for fact in facts}) == 3
    assert all(fact["spans_hosts"] for fact in facts)
    payload = sum(array.nbytes for array in sample_arrays(0))
    assert all(host.sent_bytes() > 2 * payload for host in hosts)
    return [fact["me"] for fact in facts]


def test_zeromq_with_a_key_on_a_shaped_link(hosts, tmp_path):
    hosts.shape(200)
    make_key(tmp_path / "key")
    flags = [{"bind": "*:7000"}, {"join": "host0:7000"}, {"join": "host0:7000", "bind": "eth0"}]
    processes = [
        subprocess.Popen([*host.prefix, *EXCHANGE, tmp_path, json.dumps(own)], cwd=ROOT)
        for host, own in reversed(list(zip(hosts, flags, strict=True)))
    ]
    assert [process.wait(90) for process in processes] == [0, 0, 0]
    for host, name in zip(hosts, names_after_exchange(hosts, tmp_path), strict=True):
        assert name.startswith(f"tcp://{host.ip}:")
    assert b"rate 200Mbit" in subprocess.check_output([*hosts[1].prefix, "tc", "qdisc"])


def test_mpi_goes_over_the_links(hosts, tmp_path):
    mpiexec = [Path(sys.executable).with_name("mpiexec"), "-f", hosts.host_file, "-n", "3"]
    subprocess.run(
        [*hosts[0].prefix, *mpiexec, *EXCHANGE, tmp_path], cwd=ROOT, timeout=90, check=True
    )
    assert names_after_exchange(hosts, tmp_path) == [0, 1, 2]


def test_nothing_outlives_the_hosts(hosts):
    with make_hosts(1) as (host,):
        command = [*host.prefix, "sh", "-c", "hostname && exec sleep 600"]
        left = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert left.stdout.readline() == b"host0\n"
    with left:
        assert left.wait(30) == -9
    assert not Path(host.prefix[0]).exists()
    assert subprocess.check_output([*hosts[2].prefix, "hostname"]) == b"host2\n"
