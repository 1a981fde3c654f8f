"""What every channel must do. Each case runs on all ranks at once, on any number from two."""

import msgspec
import numpy as np

from singa_py.comm import Message

WAIT = 30


class Note(msgspec.Struct, tag=True):
    number: int


class Text(msgspec.Struct, tag=True):
    text: str


Header = Note | Text


def others(channel):
    return [rank for rank in range(channel.size) if rank != channel.rank]


def sample_arrays(rank):
    sizes = [0, 1, 3, 1001, 70_001]
    dtypes = [np.uint8, np.float32, np.float64, np.int64]
    return tuple((np.arange(size) + rank).astype(dtype) for size in sizes for dtype in dtypes)


def arrays_arrive_intact_from_every_rank(channel):
    for rank in range(channel.size):
        channel.send(rank, Message(Text(f"é{channel.rank}"), sample_arrays(channel.rank)))
    received = dict(channel.receive(WAIT) for _ in range(channel.size))
    assert sorted(received) == list(range(channel.size))
    for sender, message in received.items():
        assert message.header == Text(f"é{sender}")
        for array, expected in zip(message.arrays, sample_arrays(sender), strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
            assert array.flags.aligned and array.flags.writeable


def a_long_backlog_keeps_its_order(channel):
    count = 2500
    for number in range(count):
        arrays = () if number % 500 else (np.full(50_000, number),)
        channel.send((channel.rank + 1) % channel.size, Message(Note(number), arrays))
    assert [channel.receive(WAIT)[1].header.number for _ in range(count)] == list(range(count))


def all_may_flush_before_any_receives(channel):
    array = np.full(1_000_000, channel.rank + 1.0)
    for rank in others(channel):
        channel.send(rank, Message(Note(0), (array,)))
    channel.flush(WAIT)
    array[:] = -1
    for _ in others(channel):
        sender, message = channel.receive(WAIT)
        assert (message.arrays[0] == sender + 1).all()


def received_arrays_are_the_callers_to_keep(channel):
    for number in range(20):
        arrays = (np.full(8, number, np.uint8), np.full(20_000, number))
        channel.send((channel.rank + 1) % channel.size, Message(Note(number), arrays))
    kept = []
    for _ in range(20):
        for array in channel.receive(WAIT)[1].arrays:
            array += 100
            kept.append(array)
    assert [set(array.tolist()) for array in kept] == [{100 + i // 2} for i in range(40)]


def silence_gives_none(channel):
    assert channel.receive(0) is None
    assert channel.receive(0.02) is None
    channel.flush(0)


CASES = [
    arrays_arrive_intact_from_every_rank,
    a_long_backlog_keeps_its_order,
    all_may_flush_before_any_receives,
    received_arrays_are_the_callers_to_keep,
    silence_gives_none,
]


def envelope(sender=0, header=None, arrays=()):
    return msgspec.msgpack.encode((sender, header or Note(0), arrays))


# Each is an envelope and the pieces of data that come with it.
MALFORMED = [
    (b"", []),
    (b"\xc1 not msgpack", [b"1234"]),
    (envelope(header={"type": "Unknown"}), []),
    (envelope(header={"type": "Note", "number": "one"}), []),
    (envelope(sender=10_000), []),
    (envelope(), [b"1234"]),
    (envelope(arrays=[("<f4", 1)]), []),
    (envelope(arrays=[("<f4", 1)]), [b"123"]),
    (envelope(arrays=[("<f4", 1), ("<f8", 1)]), [b"12345678", b"1234"]),
    (envelope(arrays=[("<f4", 2**60)]), [b"1234"]),
    (envelope(arrays=[("<f4", -1)]), [b"1234"]),
    (envelope(arrays=[("|O", 1)]), [b"12345678"]),
]
