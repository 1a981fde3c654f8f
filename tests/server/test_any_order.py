"""The real worker, shard and coordinator with no sockets, under delays and repeated answers."""

import collections
import json
import random
from unittest.mock import Mock

import pytest

from singa_py.comm import Message
from singa_py.errors import JobError
from singa_py.job import load_job, prepare
from singa_py.job.identity import identity
from singa_py.nn.weights import Weights
from singa_py.run import RunFolder
from singa_py.server import protocol
from singa_py.server.coordinator import Coordinator
from singa_py.server.layout import Layout
from singa_py.server.partition import cut_parameters
from singa_py.server.recorder import Recorder
from singa_py.server.shard import Shard
from singa_py.workers.stopwatch import Stopwatch
from singa_py.workers.worker import Worker
from tests.training.golden import STORED, job_file

REPEATED = protocol.Contribution | protocol.Report | protocol.Score


def simulate(training, layout, out, seed, identities=None):
    """Messages keep their order between two ranks, but an answer may come again at any time."""
    chance, queues = random.Random(seed), collections.defaultdict(collections.deque)
    parts = cut_parameters(training.model.declarations, len(layout.shard_ranks))
    weights = [Weights(training.model) for _ in range(layout.size)]

    def sender(rank):
        def send(to, message):
            for route in range(2 if isinstance(message.header, REPEATED) else 1):
                copied = Message(message.header, tuple(array.copy() for array in message.arrays))
                queues[rank, to, route].append(copied)

        return send

    workers = {
        rank: Worker(number, training, weights[rank], parts, Stopwatch(), sender(rank))
        for number, rank in enumerate(layout.worker_ranks)
    }
    shards = [
        Shard(rank, part, weights[rank].trained, training, layout, sender(rank))
        for rank, part in enumerate(parts)
    ]
    with RunFolder(out, training.record, identity) as folder:
        recorder = Recorder(training, weights[0], folder, Mock())
        coordinator = Coordinator(training, layout, parts, recorder, sender(0))
        for rank, name in enumerate(identities or ["same"] * layout.size):
            sender(rank)(0, Message(protocol.Hello(name, "here", rank, 1)))
        while waiting := [key for key, queue in queues.items() if queue]:
            source, to, _ = key = chance.choice(waiting)
            message = queues[key].popleft()
            if isinstance(message.header, protocol.ForWorker):
                workers[to].handle(source, message)
            elif isinstance(message.header, protocol.ForShard):
                shards[to].handle(source, message)
            elif not isinstance(message.header, protocol.End):
                coordinator.handle(source, message)
    return json.loads((out / "result.json").read_text())


@pytest.mark.parametrize("layout", [Layout(3, 0), Layout(2, 3), Layout(7, 2)], ids=str)
def test_any_order_and_any_repeats_give_the_stored_bits(layout, tmp_path):
    training = prepare(
        load_job(job_file("tables", tmp_path), [f"cluster.servers={layout.servers}"])
    )
    result = simulate(training, layout, tmp_path / "run", seed=layout.size)
    expected = json.loads(STORED.read_text())["tables"]
    assert {key: result[key] for key in expected} == expected


def test_a_process_with_another_job_is_named(tmp_path):
    training = prepare(load_job(job_file("plain-sgd", tmp_path)))
    with pytest.raises(JobError, match="worker 1 on here has another job"):
        simulate(training, Layout(2, 1), tmp_path / "run", 0, ["same", "same", "other"])
