import shutil
import stat
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
import zmq

from singa_py.comm import Message
from singa_py.comm.zeromq import ZmqChannel, make_socket_folder
from tests.comm.contract import CASES, MALFORMED, WAIT, Header, Note, envelope


@pytest.fixture
def folder():
    path = make_socket_folder()
    yield path
    shutil.rmtree(path)


@pytest.mark.parametrize("case", CASES)
def test_contract(case, folder):
    def run(rank):
        with closing(ZmqChannel(Header, folder, rank, 3)) as channel:
            case(channel)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))


def test_messages_wait_for_a_rank_that_starts_late_and_close_delivers_them(folder):
    sender = ZmqChannel(Header, folder, 0, 2)
    array = np.arange(2_000_000)
    for number in range(2000):
        sender.send(1, Message(Note(number), () if number % 1000 else (array,)))
    with pytest.raises(TimeoutError, match="rank 1 did not take a message"):
        sender.flush(0.02)
    with closing(ZmqChannel(Header, folder, 1, 2)) as receiver:
        sender.close()
        messages = [receiver.receive(WAIT)[1] for _ in range(2000)]
    assert [message.header.number for message in messages] == list(range(2000))
    np.testing.assert_array_equal(messages[1000].arrays[0], array)


def test_close_gives_up_on_a_rank_that_never_starts(folder):
    channel = ZmqChannel(Header, folder, 0, 2)
    channel.send(1, Message(Note(0), (np.zeros(100_000),)))
    channel.close(0.02)


def test_malformed_messages_are_dropped(folder):
    with (
        closing(ZmqChannel(Header, folder, 1, 2)) as channel,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as raw,
    ):
        raw.connect(f"ipc://{folder}/1")
        for head, pieces in MALFORMED:
            raw.send_multipart([head, *pieces])
        raw.send(envelope(header=Note(42)))
        assert channel.receive(1e300)[1].header == Note(42)


@pytest.mark.parametrize("name", ["x" * 120, "not-utf8-\udcff"])
def test_the_folder_is_private_and_usable_under_any_tmpdir(name, folder, monkeypatch):
    (folder / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / name))
    made = make_socket_folder()
    try:
        assert stat.S_IMODE(made.stat().st_mode) == 0o700
        with closing(ZmqChannel(Header, made, 999, 1000)) as channel:
            channel.send(999, Message(Note(1)))
            assert channel.receive(WAIT)[0] == 999
    finally:
        shutil.rmtree(made)
