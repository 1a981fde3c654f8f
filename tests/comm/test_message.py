import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.comm import Message
from singa_py.comm.message import Codec
from tests.comm.contract import Header, Note, Text

CODEC = Codec(Header, rank=1, size=2)


def test_an_envelope_describes_its_message():
    data = CODEC.encode(0, Message(Note(7), (np.zeros(3, np.float32), np.zeros(0, np.int64))))
    assert CODEC.decode(data) == (1, Note(7), [np.float32, np.int64], [12, 0])


@pytest.mark.parametrize(
    "array", [np.zeros(2, np.int32), np.zeros(2, ">f4"), np.zeros((2, 2)), np.zeros(4)[::2]]
)
def test_an_array_that_cannot_travel_is_refused(array):
    with pytest.raises(ValueError, match="flat contiguous arrays"):
        CODEC.encode(0, Message(Note(0), (array,)))


@pytest.mark.parametrize("rank", [-1, 2])
def test_a_rank_that_does_not_exist_is_refused(rank):
    with pytest.raises(ValueError, match=f"no rank {rank} among 2"):
        CODEC.encode(rank, Message(Note(0)))


@given(st.integers(0, 255))
def test_a_damaged_envelope_is_dropped_or_well_typed(byte):
    data = CODEC.encode(0, Message(Text("abc"), (np.zeros(3),)))
    for place in range(len(data)):
        assert CODEC.decode(data[:place]) is None
        envelope = CODEC.decode(data[:place] + bytes([byte]) + data[place + 1 :])
        assert envelope is None or isinstance(envelope.header, Text)
