import tracemalloc
import typing
import weakref

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import inspect

from singa_py.comm import Message
from singa_py.comm.message import ChunkedArray, Codec
from singa_py.step import protocol
from tests.comm.contract import Header, Note

CODEC = Codec(Header, str, chunk_bytes=5000)
REAL = Codec(protocol.Header, str, chunk_bytes=5000)


def test_small_arrays_ride_in_the_envelope_and_large_ones_are_cut():
    large = np.arange(1500.0)
    data, chunks = CODEC.encode("me", Message(Note(7), (large, np.arange(3, dtype=np.uint16))))
    assert [chunk.nbytes for chunk in chunks] == [5000, 5000, 2000]
    assert b"".join(chunks) == large.tobytes()
    route, header, (chunked, small) = CODEC.decode(data, [5000, 5000, 2000])
    assert (route, header, chunked) == ("me", Note(7), (np.float64, 1500, slice(0, 3)))
    np.testing.assert_array_equal(small, np.array([0, 1, 2], np.uint16), strict=True)
    assert CODEC.decode(data, [5000, 2000, 5000]) is None


@pytest.mark.parametrize("size", [600, 6000])
def test_chunks_keep_the_very_array_alive_even_if_it_is_a_view(size):
    view = np.zeros(10_000)[:size]
    lent = weakref.ref(view)
    _, chunks = CODEC.encode("me", Message(Note(0), (view,)))
    del view
    assert lent() is not None
    del chunks
    assert lent() is None


@pytest.mark.parametrize(
    "array", [np.zeros(2, np.int32), np.zeros(2, ">f4"), np.zeros((2, 2)), np.zeros(4)[::2]]
)
def test_an_array_that_cannot_travel_is_refused(array):
    with pytest.raises(ValueError, match="flat contiguous arrays"):
        CODEC.encode("me", Message(Note(0), (array,)))


def example(kind):
    """A value of a type as msgspec describes it, so that every header of the protocol is tried."""
    match kind:
        case inspect.StructType():
            return kind.cls(**{field.name: example(field.type) for field in kind.fields})
        case inspect.NamedTupleType():
            return kind.cls(*(example(field.type) for field in kind.fields))
        case inspect.UnionType():
            return example(kind.types[0])
        case inspect.TupleType():
            return tuple(map(example, kind.item_types))
        case inspect.CollectionType():
            return [example(kind.item_type)]
        case inspect.DictType():
            return {example(kind.key_type): example(kind.value_type)}
        case inspect.LiteralType():
            return kind.values[0]
    return {"Int": 300, "Float": 0.5, "Str": "é", "Bool": True, "Bytes": b"x", "None": None}.get(
        type(kind).__name__.removesuffix("Type")
    )


ENVELOPES = [
    REAL.encode("me", Message((7, 1, example(kind)), (np.zeros(2), np.zeros(1000))))[0]
    for kind in inspect.type_info(protocol.Body).types
]
SIZES = [5000, 3000]


def check(data, sizes):
    """Whatever is let through is well typed, and describes just the bytes that came."""
    if envelope := REAL.decode(data, sizes):
        assert isinstance(envelope.header[2], typing.get_args(protocol.Body))
        chunked = [array for array in envelope.arrays if isinstance(array, ChunkedArray)]
        for array in chunked:
            assert array.length * array.dtype.itemsize == sum(sizes[array.chunks])
        assert [size for array in chunked for size in sizes[array.chunks]] == sizes
    return envelope


def test_every_header_of_the_protocol_arrives_whole_and_never_cut_short():
    for data in ENVELOPES:
        assert check(data, SIZES)
        assert not any(check(data[:place], SIZES) for place in range(len(data)))


@given(st.binary(min_size=1, max_size=5), st.integers(0, 2))
def test_a_damaged_envelope_is_dropped_or_well_typed(damage, removed):
    for data in ENVELOPES:
        for place in range(len(data)):
            check(data[:place] + damage + data[place + removed :], SIZES)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["<f4", "<u2", "|u1", "|O"]),
            st.sampled_from([0, 1, 1250, 2500, 5001, -1, 2**63]) | st.binary(max_size=4),
        ),
        max_size=2,
    ),
    st.lists(st.sampled_from([0, 1, 2, 4, 2500, 5000]), max_size=3),
)
def test_any_claim_about_any_chunks_is_dropped_or_true(arrays, sizes):
    header = msgspec.msgpack.decode(ENVELOPES[0])[1]
    check(msgspec.msgpack.encode(("me", header, arrays)), sizes)


@pytest.mark.parametrize(
    "claim",
    [b"\xdd\x10\0\0\0", b"\xdf\x10\0\0\0", b"\xc6\x10\0\0\0", b"\xdb\x10\0\0\0", b"\x91" * 5000],
    ids=["list", "map", "bytes", "text", "nesting"],
)
def test_a_huge_claim_allocates_nothing(claim):
    tracemalloc.start()
    try:
        for data in ENVELOPES:
            for place in range(len(data)):
                check(data[:place] + claim + data[place + 1 :], SIZES)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
