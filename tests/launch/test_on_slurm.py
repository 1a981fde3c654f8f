"""srun and slurm.sh on a real one-node Slurm, on a loopback of its own. It takes minutes:

apt-get install slurm-wlm munge openmpi-bin libpmix-dev
SINGA_PY_TEST_SLURM=1 pytest tests/launch/test_on_slurm.py
"""

import json
import os
import socket
import subprocess
import sys
import time
from subprocess import PIPE

import pytest

from tests.training.harness import CHECKOUT, EXAMPLE, LOCAL, WAIT, train, wait_for

pytestmark = pytest.mark.skipif(
    not os.environ.get("SINGA_PY_TEST_SLURM"), reason="set SINGA_PY_TEST_SLURM, as root"
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
TmpFS={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 State=UP
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
"""
# The first process of the node's namespace. When its input closes, all the others end with it.
NODE = """
ip link set lo up
ip address add 127.0.0.2/8 dev lo  # With 127.0.0.1 alone, glibc takes IPv4 to be absent.
mungekey --keyfile=$PWD/munge.key
munged --force --socket=$PWD/munge.socket --key-file=$PWD/munge.key --pid-file=$PWD/munge.pid \\
    --log-file=$PWD/munge.log --seed-file=$PWD/munge.seed
slurmctld
slurmd
echo up
read line
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    """Gives a function that runs a command on the node. The daemons end with the node."""
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "singa-py").write_text(f'#!/bin/sh\nexec {sys.executable} -m singa_py "$@"\n')
    (folder / "singa-py").chmod(0o755)
    env = os.environ | {"SLURM_CONF": f"{folder}/slurm.conf", "PYTHONPATH": str(CHECKOUT)}
    env["PATH"] = f"{folder}:{env['PATH']}"
    (folder / "spool").mkdir()
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(CONFIGURATION.format(host=host, folder=folder))
    namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    options = {"env": env, "cwd": folder, "text": True}
    with subprocess.Popen(
        [*namespaces, "sh", "-ec", NODE], stdin=PIPE, stdout=PIPE, **options
    ) as node:
        assert node.stdout.readline() == "up\n"
        enter = ["nsenter", f"--net=/proc/{node.pid}/ns/net"]
        yield lambda *command: subprocess.check_output([*enter, *command], **options).strip()


def submit(slurm, job, out, *flags):
    log = f"--output={out}.log"
    script = [CHECKOUT / "launch/slurm.sh", job, "--out", out, *flags]
    return slurm("sbatch", "--parsable", "--ntasks=2", log, *script)


def until_completed(slurm, number):
    for _ in range(WAIT // 2):
        state = slurm("squeue", "--noheader", "--states=all", f"--job={number}", "--format=%T")
        if state == "COMPLETED":
            return
        assert state in ("PENDING", "RUNNING", "COMPLETING", "REQUEUED")
        time.sleep(2)
    raise AssertionError("the job never ended")


@pytest.mark.parametrize(
    ("name", "steps", "event"), [("digits", 15000, "preempted"), ("fashion-mlp", 1000, "warned")]
)
def test_a_job_is_requeued_and_ends_with_local_modes_digest(
    name, steps, event, slurm, shared, tmp_path
):
    job = EXAMPLE if name == "digits" else shared / f"jobs/{name}.toml"
    out = tmp_path / "run"
    flags = [f"--set=train.steps={steps}", "--set=train.checkpoint_every=100"]
    number = submit(slurm, job, out, *flags)
    wait_for(lambda: list(out.glob("checkpoints/*.safetensors")))
    if event == "warned":
        slurm("scancel", "--batch", "--signal=USR1", number)
    else:
        slurm("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    until_completed(slurm, number)
    log = out.with_suffix(".log").read_text()
    assert all(words in log for words in ("2 workers", "stopped by a signal", "resuming")), log
    local = train(job, tmp_path / "local", LOCAL, *flags)
    assert json.loads((out / "result.json").read_text()) == local.result


TRAIN = ("singa-py", "train", "--set=train.steps=20")


@pytest.fixture
def site_mpi(slurm):
    """Runs a command without the variables by which the other tests choose their MPI."""
    return lambda *command: slurm("env", "-u", "MPIEXEC", "-u", "MPI4PY_LIBMPI", *command)


@pytest.mark.parametrize("interface", ["pmi2", "pmix"])
def test_sruns_tasks_are_one_run(interface, site_mpi, tmp_path):
    output = site_mpi("srun", f"--mpi={interface}", "-n2", *TRAIN, f"--out={tmp_path}/run")
    local = train(EXAMPLE, tmp_path / "local", LOCAL, TRAIN[-1])
    assert "2 workers" in output and output.count(local.result["digest"]) == 1


@pytest.mark.parametrize(("interface", "words"), [("none", "without MPI"), ("pmix", "MPICH")])
def test_tasks_with_no_usable_mpi_are_refused(interface, words, slurm, tmp_path):
    command = ["srun", f"--mpi={interface}", "-n2", *TRAIN, f"--out={tmp_path}/run"]
    output = slurm("sh", "-c", '! "$@" 2>&1', "sh", *command)
    assert words in output.partition("srun started 2 tasks")[2].partition(". Use")[0]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("interface", ["none", "pmi2", "pmix"])
def test_a_shell_in_a_step_of_one_task_runs_ordinary_commands(interface, slurm, tmp_path):
    command = f"{' '.join(TRAIN)} --out={tmp_path}"
    script = f"{command}/a --set=seed=x; {command}/b --workers=2 && {command}/c"
    assert slurm("srun", f"--mpi={interface}", "-n1", "sh", "-c", script).count("digest ") == 2
