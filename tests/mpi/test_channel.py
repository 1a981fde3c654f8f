from contextlib import closing

import numpy as np
import pytest

from singa_py.comm import Message
from tests.comm.contract import CASES, MALFORMED, WAIT, Header, Note, envelope

pytestmark = pytest.mark.mpi(min_size=2)


@pytest.fixture
def mpi():
    from singa_py.comm import mpi

    return mpi


@pytest.mark.parametrize("chunk_bytes", [1 << 30, 9_999])
@pytest.mark.parametrize("case", CASES)
def test_contract(case, chunk_bytes, mpi, world):
    with closing(mpi.MpiChannel(Header, world, chunk_bytes)) as channel:
        case(channel)


def test_malformed_messages_are_dropped(mpi, world):
    with closing(mpi.MpiChannel(Header, world)) as channel:
        if channel.rank == 0:
            for head, pieces in [*MALFORMED, (envelope(header=Note(42)), [])]:
                for piece in pieces:
                    channel._comm.Send(piece, 1, mpi._CHUNK)
                channel._comm.Send(head, 1, mpi._ENVELOPE)
        elif channel.rank == 1:
            assert channel.receive(WAIT)[1].header == Note(42)


def test_flush_names_a_busy_rank_and_close_delivers(mpi, world):
    array = np.arange(2_000_000)
    with closing(mpi.MpiChannel(Header, world)) as channel:
        if channel.rank == 0:
            for rank in range(1, channel.size):
                channel.send(rank, Message(Note(0), (array,)))
            with pytest.raises(TimeoutError, match="rank 1 did not take a message"):
                channel.flush(0.02)
        world.Barrier()
        # Any further rank closes without having asked for its message.
        if channel.rank == 1:
            np.testing.assert_array_equal(channel.receive(WAIT)[1].arrays[0], array)
    channel.flush(0)
