import shutil
import socket
import stat
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from ipaddress import ip_address

import numpy as np
import pytest
import zmq
from zmq.utils import z85

from singa_py.comm import Message
from singa_py.comm.addresses import in_folder, make_socket_folder, over_tcp
from singa_py.comm.keys import Key
from singa_py.comm.zeromq import ZmqChannel
from singa_py.errors import JobError
from tests.comm.contract import (
    CASES,
    WAIT,
    Header,
    Note,
    an_array_past_2_gib_arrives_intact,
    envelope,
    eventually,
    malformed,
)

KEY, OTHER_KEY = Key(b"a" * 32), Key(b"b" * 32)
ROUTE = ("stranger", "")


@pytest.fixture
def folder():
    path = make_socket_folder()
    yield path
    shutil.rmtree(path)


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(closing(ZmqChannel(Header, *arguments)))


@pytest.fixture
def raw():
    with zmq.Context() as context, context.socket(zmq.PUSH) as push:
        push.linger = 0
        yield push


def greet(sender, to, receiver, number=1):
    """Fails if anything else was waiting for the receiver."""
    sender.send(to, Message(Note(number)))
    name, message = receiver.receive(WAIT)
    assert (name, message.header) == (sender.me, Note(number))


@pytest.mark.parametrize("transport", ["ipc", "tcp-in-small-chunks", "curve"])
@pytest.mark.parametrize("case", CASES)
def test_contract(case, transport, folder, start):
    if transport == "ipc":
        channels = [start(in_folder(folder, coordinates=not number)) for number in range(3)]
    else:
        key, chunk_bytes = (KEY, None) if transport == "curve" else (None, 99_999)
        first = start(over_tcp(key=key), chunk_bytes)
        joining = over_tcp(join=first.advertised, key=key)
        channels = [first, start(joining, chunk_bytes), start(joining, chunk_bytes)]
    assert [channel.first == channel.me for channel in channels] == [True, False, False]
    assert not any(channel.spans_hosts for channel in channels)
    peers = [channel.me for channel in channels]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda channel: case(channel, peers), channels))


@pytest.mark.slow
def test_an_array_past_2_gib(folder, start):
    """TCP differs only in having smaller frames."""
    channels = [start(in_folder(folder, coordinates=first)) for first in (True, False)]
    peers = [channel.me for channel in channels]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(an_array_past_2_gib_arrives_intact, channels, [peers] * 2))


def test_messages_wait_for_a_coordinator_that_starts_late_and_close_delivers_them(folder, start):
    sender = start(in_folder(folder, coordinates=False))
    array = np.arange(2_000_000)
    for number in range(1200):
        sender.send(sender.first, Message(Note(number), () if number % 1000 else (array,)))
    receiver = start(in_folder(folder, coordinates=True))
    sender.close(WAIT)
    sender.send(sender.first, Message(Note(0)))
    messages = [receiver.receive(WAIT)[1] for _ in range(1200)]
    assert [message.header.number for message in messages] == list(range(1200))
    np.testing.assert_array_equal(messages[1000].arrays[0], array)


def test_close_does_not_wait_for_the_dead(folder, start):
    gone = start(over_tcp())
    gone.close()
    for endpoints in (in_folder(folder, coordinates=False), over_tcp(join=gone.advertised)):
        channel = start(endpoints)
        channel.send(channel.first, Message(Note(0), (np.zeros(100_000),)))
        channel.close(1e300)


def test_a_frozen_coordinator_is_no_refusal_and_close_gives_up_on_it(start):
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        channel = start(over_tcp(join=str(frozen.getsockname()[1]), key=KEY))
        channel.send(channel.first, Message(Note(0)))
        assert channel.receive(0.1) is None
        channel.close(0.02)


def test_forget_lets_go_of_what_is_queued(folder, start):
    channel = start(in_folder(folder, coordinates=False))
    peer, array = f"ipc://{folder}/absent#1", np.zeros(100_000)
    lent = weakref.ref(array)
    channel.send(peer, Message(Note(0), (array,)))
    del array
    assert lent() is not None
    channel.forget(peer)
    eventually(lambda: lent() is None)
    channel.forget(channel.first)
    greet(channel, channel.first, start(in_folder(folder, coordinates=True)))


@pytest.mark.parametrize("bind", ["127.0.0.1", "::1", "lo"])
def test_a_replacement_takes_the_address_at_once_but_not_its_predecessors_messages(bind, start):
    old = start(over_tcp(bind=bind, key=KEY))
    member = start(over_tcp(join=old.advertised, key=KEY))
    greet(member, member.first, old)
    old.close()
    new = start(over_tcp(bind=old.bound, key=KEY))
    assert new.advertised == old.advertised and new.me != old.me

    def heard():
        member.send(member.first, Message(Note(1)))
        return new.receive(0.02)

    eventually(heard)
    member.send(old.me, Message(Note(0)))
    member.send(new.me, Message(Note(2)))
    while (header := new.receive(WAIT)[1].header) != Note(2):
        assert header == Note(1)
    greet(new, member.me, member)


def test_the_coordinator_is_reached_where_it_was_joined_whatever_it_advertises(start):
    first = start(over_tcp(advertise="127.0.0.2"))
    member = start(over_tcp(join=first.bound))
    assert first.me.startswith("tcp://127.0.0.2:")
    greet(member, first.me, first)


def test_two_jobs_get_their_own_ports_and_a_taken_one_is_refused(start):
    one, two = start(over_tcp()), start(over_tcp())
    assert one.bound != two.bound and one.bound.startswith("tcp://127.0.0.1:")
    with pytest.raises(JobError, match=f"cannot listen on {one.bound}: .* in use. Give --bind"):
        start(over_tcp(bind=one.bound, key=KEY))


@pytest.mark.parametrize(
    ("servers", "joiners", "cause"),
    [(KEY, OTHER_KEY, "another key"), (KEY, None, "wants the job's key"), (None, KEY, "or none")],
    ids=["wrong", "missing", "unwanted"],
)
def test_a_joiner_is_told_that_its_key_does_not_fit(servers, joiners, cause, start):
    first = start(over_tcp(key=servers))
    joiner = start(over_tcp(join=first.advertised, key=joiners))
    joiner.send(joiner.first, Message(Note(0)))
    with pytest.raises(JobError, match=f"{first.advertised} refused .*{cause}.*--key"):
        joiner.receive(WAIT)
    for _ in range(3):
        joiner.send(joiner.first, Message(Note(0)))
    joiner.close(0)
    greet(start(over_tcp(join=first.advertised, key=servers)), first.me, first)


def test_the_public_half_of_the_key_admits_nobody(start, raw):
    first = start(over_tcp(key=KEY))
    raw.curve_publickey, raw.curve_secretkey = zmq.curve_keypair()
    raw.curve_serverkey = zmq.curve_public(z85.encode(KEY.secret))
    with raw.get_monitor_socket(zmq.EVENT_HANDSHAKE_FAILED_AUTH) as refusals:
        raw.connect(first.bound)
        with suppress(zmq.Again):
            raw.send(envelope(ROUTE), zmq.DONTWAIT)
        assert refusals.poll(1000 * WAIT)
        raw.disable_monitor()
    greet(first, first.me, first)


@pytest.mark.parametrize("key", [None, KEY], ids=["plain", "curve"])
def test_a_connection_that_talks_nonsense_or_announces_a_huge_frame_is_cut(key, start):
    first = start(over_tcp(key=key))
    mechanism = (b"CURVE" if key else b"NULL").ljust(52, b"\0")
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + mechanism
    for data in (b"\xff" * 200, greeting + b"\x06" + (5 << 20).to_bytes(8)):
        port = int(first.bound.rpartition(":")[2])
        # Shorter than ZeroMQ's own limit on a handshake.
        with socket.create_connection(("127.0.0.1", port), 20) as link:
            link.sendall(data)
            with suppress(ConnectionResetError):
                while link.recv(4096):
                    pass
    greet(first, first.me, first)


def test_malformed_messages_are_dropped(start, raw):
    channel = start(over_tcp())
    raw.connect(channel.bound)
    for head, chunks in malformed(ROUTE):
        raw.send_multipart([head, *chunks])
    raw.send(envelope(ROUTE, Note(42)))
    assert channel.receive(1e300)[1].header == Note(42)


@pytest.mark.parametrize("name", ["x" * 120, "not-utf8-\udcff", "a#b c"])
def test_the_folder_is_private_and_usable_under_any_tmpdir(name, folder, start, monkeypatch):
    (folder / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder / name))
    made = make_socket_folder()
    try:
        assert stat.S_IMODE(made.stat().st_mode) == 0o700
        first, other = (start(in_folder(made, coordinates=leads)) for leads in (True, False))
        greet(other, other.first, first)
        greet(first, other.me, other)
    finally:
        shutil.rmtree(made)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_a_coordinator_is_found_at_the_new_address_of_its_name(start, monkeypatch):
    old = start(over_tcp())
    worker = start(over_tcp(join=old.advertised)._replace(join_name="node1"))
    greet(worker, worker.first, old)
    old.close()
    new = start(over_tcp(bind=old.bound.replace("127.0.0.1", "127.0.0.2")))
    monkeypatch.setattr("singa_py.comm.addresses._look_up", lambda _: [ip_address("127.0.0.2")])
    monkeypatch.setattr("singa_py.comm.zeromq._LOOK_UP_SECONDS", 0)
    assert worker.receive(0) is None
    greet(worker, worker.first, new)
