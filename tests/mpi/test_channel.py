import weakref
from contextlib import closing

import numpy as np
import pytest

from singa_py.comm import Message
from tests.comm.contract import (
    CASES,
    WAIT,
    Header,
    Note,
    Text,
    an_array_past_2_gib_arrives_intact,
    envelope,
    malformed,
)

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture
def mpi():
    from singa_py.comm import mpi

    return mpi


@pytest.mark.parametrize("chunk_bytes", [1 << 30, 9_999])
@pytest.mark.parametrize("case", CASES)
def test_contract(case, chunk_bytes, mpi, world):
    with closing(mpi.MpiChannel(Header, world, chunk_bytes)) as channel:
        assert (channel.me, channel.first, channel.spans_hosts) == (world.Get_rank(), 0, False)
        case(channel, list(range(world.Get_size())))


def test_a_window_bounds_what_is_moving_and_keeps_the_order(mpi, world, monkeypatch):
    moving_bytes, seen = mpi._Incoming.moving_bytes, []

    def watched(incoming):
        seen.append(sum(nbytes for _, nbytes in incoming.moving))
        return moving_bytes(incoming)

    monkeypatch.setattr(mpi._Incoming, "moving_bytes", watched)
    arrays = [np.arange(size) for size in (50_000, 3, 2_000, 9_000, 0, 300)]
    with closing(mpi.MpiChannel(Header, world, 10_000)) as channel:
        channel._window_bytes = 30_000
        for number, array in enumerate(arrays):
            channel.send((channel.me + 1) % channel.size, Message(Note(number), (array,)))
        for number, array in enumerate(arrays):
            _, message = channel.receive(WAIT)
            assert message.header == Note(number) and np.array_equal(message.arrays[0], array)
    assert 30_000 <= max(seen) < 40_000


def test_an_array_past_2_gib(mpi, world):
    with closing(mpi.MpiChannel(Header, world)) as channel:
        an_array_past_2_gib_arrives_intact(channel, list(range(world.Get_size())))
        world.Barrier()  # An idle rank's close would give up waiting.


def test_malformed_messages_are_dropped(mpi, world):
    with closing(mpi.MpiChannel(Header, world)) as channel:
        if channel.me == 0:
            for head, chunks in [*malformed(None), (envelope(None, Note(42)), [])]:
                for chunk in chunks:
                    channel._comm.Send(chunk, 1, mpi._CHUNK)
                channel._comm.Send(head, 1, mpi._ENVELOPE)
        elif channel.me == 1:
            assert channel.receive(WAIT)[1].header == Note(42)


def test_a_long_header_is_not_overtaken(mpi, world):
    headers = [Text("x" * 300_000), Note(1)]
    with closing(mpi.MpiChannel(Header, world)) as channel:
        for header in headers:
            channel.send((channel.me + 1) % channel.size, Message(header))
        assert [channel.receive(WAIT)[1].header for _ in headers] == headers


def test_a_busy_rank_holds_up_nobody_and_close_delivers(mpi, world):
    array = np.arange(2_000_000)
    lent = weakref.ref(array)
    with closing(mpi.MpiChannel(Header, world)) as channel:
        if channel.me == 0:
            for rank in range(1, channel.size):
                channel.send(rank, Message(Note(0), (array,)))
            del array
            with channel.computing():
                assert lent() is not None
        world.Barrier()
        # Any further rank closes without having asked for its message.
        if channel.me == 1:
            np.testing.assert_array_equal(channel.receive(WAIT)[1].arrays[0], array)
    assert channel.me or lent() is None
    channel.send(0, Message(Note(0)))
