"""The promises of docs/reference/reliability.md that no other test covers."""

import re
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import zmq

import singa_py
from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.server.reporting import announcements
from tests.comm.contract import malformed
from tests.training.harness import (
    CHECKOUT,
    WAIT,
    Command,
    Layout,
    Run,
    assert_same_bits,
    train,
    write_job,
)
from tests.training.paced import Paced

JOB = {
    "model": {"layers": [{"type": "linear", "units": 3}], "loss": "cross_entropy"},
    "train": {"batch": 8, "epochs": 2},
    "updater": {"type": "sgd"},
}


@pytest.fixture
def job(tmp_path):
    x = np.arange(58, dtype=np.float32).reshape(29, 2)
    return write_job(tmp_path, JOB, train=(x, np.arange(29) % 3))


def test_a_cpu_that_is_not_checked_is_named_before_training(job, monkeypatch, capfd):
    for cpu, notices in (("x86_64", 0), ("aarch64", 1), ("riscv64", 1)):
        monkeypatch.setattr(announcements, "platform", Mock(**{"machine.return_value": cpu}))
        singa_py.train(job, job.with_name(cpu))
        assert capfd.readouterr().out.count(f"this CPU is {cpu}") == notices


@pytest.mark.parametrize(("drops", "sizes"), [("false", [8, 8, 8, 5]), ("true", [8, 8, 8])])
def test_epochs_differ_in_order_and_drop_a_short_batch_only_if_asked(drops, sizes, job):
    training = prepare(load_job(job, [f"train.drop_last={drops}"]))
    batches, steps = training.batches, range(training.steps)
    assert [batches.size(step) for step in steps] == sizes * 2
    ids = np.concatenate([batches.ids(step, 0, batches.size(step)) for step in steps])
    first, second = ids.reshape(2, -1).tolist()
    assert first != second
    assert len(set(first) & set(range(29))) == len(set(second) & set(range(29))) == sum(sizes)


def test_dropping_the_only_batch_is_refused(job):
    with pytest.raises(JobError, match=r"train.drop_last.*no batch of the 29 examples"):
        prepare(load_job(job, ["train.drop_last=true", "train.batch=30"]))


def test_nothing_is_unpickled_or_evaluated():
    banned = r"import (pickle|marshal|shelve)|from pickle|allow_pickle=True|_pyobj|(?<![\w.])eval\("
    for folder in ("singa_py", "server", "workers", "launch"):
        for path in (CHECKOUT / folder).rglob("*.py"):
            assert not re.search(banned, path.read_text()), path


def test_each_worker_tells_where_its_time_went(job, tmp_path):
    [line] = train(job, tmp_path / "run", Layout(workers=2, unshared=True)).metrics
    for phase in ("compute", "input", "update", "communication", "waiting"):
        each = [own[phase] for own in line["worker_seconds"]]
        assert len(each) == 2 and sum(each) > 0
        assert line["seconds"][phase] == pytest.approx(np.mean(each), abs=2e-6)


def test_nonsense_is_dropped_and_a_worker_that_flips_a_bit_is_caught(tmp_path):
    paced = Paced(tmp_path)
    flags = ["--set=train.grain=2", "--set=train.steps=300"]
    audit = ["--set=cluster.audit=0.25", "--set=train.keep_checkpoints=1000"]
    with Run(paced.job, paced.out, Layout(workers=2, servers=1), *flags, *audit) as run:
        run.until_checkpoint()
        with zmq.Context() as context, context.socket(zmq.PUSH) as stranger:
            stranger.linger = 1000 * WAIT
            stranger.connect((paced.out / "address").read_text().strip() + "/first")
            for head, chunks in malformed(("stranger", "")):
                stranger.send_multipart([head, *chunks])
        joining = ["worker", "--join", paced.out, "--threads=1"]
        with Command(sys.executable, "-m", "benchmarks.faults.faulty_worker", *joining) as liar:
            status, [message] = liar.finish()
        assert status == 1 and "worker 2" in message and "computes wrongly" in message
        paced.hurry()
        run.succeed()
    verdict = r"worker 2 on .* computes wrongly.* nothing after step (\d+) counts"
    clean = int(re.search(verdict, run.stdout)[1])
    assert clean - 3 < int(re.search(r"resuming .* after step (\d+)", run.stdout)[1]) <= clean
    assert_same_bits(run, train(paced.job, tmp_path / "local", Layout(), *flags))
