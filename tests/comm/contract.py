"""What every channel must do. Each case runs on all `peers` at once, on any number from two."""

import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np

from singa_py.comm import Message

WAIT = 30


class Note(msgspec.Struct, tag=True):
    number: int


class Text(msgspec.Struct, tag=True):
    text: str


Header = Note | Text


def next_peer(channel, peers):
    return peers[(peers.index(channel.me) + 1) % len(peers)]


def eventually(condition):
    deadline = time.monotonic() + WAIT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def sample_arrays(number):
    sizes = [0, 1, 3, 1001, 70_001]
    dtypes = [np.uint8, np.uint16, np.float32, np.float64, np.int64]
    return tuple((np.arange(size) + number).astype(dtype) for size in sizes for dtype in dtypes)


def arrays_arrive_intact_from_every_peer(channel, peers):
    own = peers.index(channel.me)
    for peer in peers:
        channel.send(peer, Message(Text(f"é{own}"), sample_arrays(own)))
    received = dict(channel.receive(WAIT) for _ in peers)
    for number, peer in enumerate(peers):
        assert received[peer].header == Text(f"é{number}")
        for array, expected in zip(received[peer].arrays, sample_arrays(number), strict=True):
            np.testing.assert_array_equal(array, expected, strict=True)
            assert array.flags.aligned and array.flags.writeable


def a_long_backlog_keeps_its_order(channel, peers):
    count = 1200
    for number in range(count):
        arrays = () if number % 500 else (np.full(50_000, number),)
        channel.send(next_peer(channel, peers), Message(Note(number), arrays))
    assert [channel.receive(WAIT)[1].header.number for _ in range(count)] == list(range(count))


def traffic_moves_while_all_compute_and_a_sent_array_is_let_go(channel, peers):
    array = np.full(1_000_000, peers.index(channel.me) + 1.0)
    lent = weakref.ref(array)
    with channel.computing():
        channel.send(next_peer(channel, peers), Message(Note(0), (array,)))
        del array
        eventually(lambda: lent() is None)
    sender, message = channel.receive(WAIT)
    assert (message.arrays[0] == peers.index(sender) + 1).all()


def two_threads_send_at_once(channel, peers):
    def send(start):
        for number in range(start, start + 100):
            arrays = (np.full(300, number), np.full(400, -number))
            channel.send(next_peer(channel, peers), Message(Note(number), arrays))

    with ThreadPoolExecutor(2) as pool:
        senders = [pool.submit(send, start) for start in (0, 100)]
        messages = [channel.receive(WAIT)[1] for _ in range(200)]
    assert [sender.result() for sender in senders] == [None, None]
    numbers = [message.header.number for message in messages]
    assert sorted(numbers, key=lambda number: number >= 100) == list(range(200))
    for number, message in zip(numbers, messages, strict=True):
        assert [set(array.tolist()) for array in message.arrays] == [{number}, {-number}]


def received_arrays_are_the_callers_to_keep(channel, peers):
    for number in range(20):
        arrays = (np.full(8, number, np.uint8), np.full(300, number), np.full(20_000, number))
        channel.send(next_peer(channel, peers), Message(Note(number), arrays))
    kept = []
    for _ in range(20):
        for array in channel.receive(WAIT)[1].arrays:
            array += 100
            kept.append(array)
    assert [set(array.tolist()) for array in kept] == [{100 + i // 3} for i in range(60)]


def useless_names_are_dropped_and_silence_gives_none(channel, peers):
    for name in [-1, 10_000, "", "#", "tcp://127.0.0.1:0#1", "tcp://127.0.0.1:99999", "ipc://\0"]:
        channel.send(name, Message(Note(0)))
        channel.forget(name)
    assert channel.receive(0) is None
    assert channel.receive(0.02) is None


CASES = [
    arrays_arrive_intact_from_every_peer,
    a_long_backlog_keeps_its_order,
    traffic_moves_while_all_compute_and_a_sent_array_is_let_go,
    two_threads_send_at_once,
    received_arrays_are_the_callers_to_keep,
    useless_names_are_dropped_and_silence_gives_none,
]


def an_array_past_2_gib_arrives_intact(channel, peers):
    """From the first peer to the second. Pages of zeros cost the sender no memory."""
    size, own = 2**28 + 1001, peers.index(channel.me)
    places = np.append(np.arange(1, size, 2**20 + 1), size - 1)
    if own == 0:
        array = np.zeros(size, np.int64)
        array[places] = places
        channel.send(peers[1], Message(Note(0), (array,)))
        assert channel.receive(10 * WAIT)[1].header == Note(size)
    elif own == 1:
        (array,) = channel.receive(10 * WAIT)[1].arrays
        channel.send(peers[0], Message(Note(len(array))))
        assert np.count_nonzero(array) == len(places) and (array[places] == places).all()


def envelope(route, header=None, arrays=()):
    return msgspec.msgpack.encode((route, header or Note(0), arrays))


def malformed(route):
    """Envelopes, each with the chunks that come with it."""
    return [
        (b"", []),
        (b"\xc1 not msgpack", [b"1234"]),
        (envelope(route, header={"type": "Unknown"}), []),
        (envelope(route, header={"type": "Note", "number": "one"}), []),
        (envelope(10_000), []),
        (envelope(route), [b"1234"]),
        (envelope(route, arrays=[("<f4", 1)]), []),
        (envelope(route, arrays=[("<f4", 0)]), []),
        (envelope(route, arrays=[("<f4", 1)]), [b"123"]),
        (envelope(route, arrays=[("<f4", b"123")]), []),
        (envelope(route, arrays=[("<f4", 1), ("<f8", 1)]), [b"12345678", b"1234"]),
        (envelope(route, arrays=[("<f4", 2**60)]), [b"1234"]),
        (envelope(route, arrays=[("<f4", -1)]), [b"1234"]),
        (envelope(route, arrays=[("|O", 1)]), [b"12345678"]),
    ]
