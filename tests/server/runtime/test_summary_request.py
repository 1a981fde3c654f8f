"""Whom a server believes about the data, before it has joined."""

import pytest

from singa_py.comm import Message
from singa_py.errors import JobError, RunError
from singa_py.server.roster import VERSIONS
from singa_py.server.runtime.summary_request import request_summary
from singa_py.step.gradient import NOTHING
from singa_py.step.layout import Slot
from singa_py.step.protocol import Hello, Refusal, SummaryReply, UnknownSender

FIRST = Slot("server", 0, "first")


class ScriptedChannel:
    """Delivers the given messages, and then nothing."""

    first, node = "first", "machine"

    def __init__(self, me, *incoming):
        self.me, self._incoming, self.sent = me, list(incoming), []

    def send(self, to, message):
        self.sent.append((to, type(message.header[2])))

    def receive(self, timeout):
        if not self._incoming:
            return None
        sender, body = self._incoming.pop(0)
        return sender, Message((0, 0, body), (NOTHING,))


def hello(number, identity=VERSIONS, has_taken_part=False):
    return Hello(identity, Slot("worker", number, "id"), "host", "machine", 1, 1, has_taken_part)


def test_the_first_server_asks_only_its_own_worker_0_and_then_its_replacement():
    channel = ScriptedChannel(
        "first",
        ("left over", hello(None, has_taken_part=True)),
        ("worker 1", hello(1)),
        ("dies", hello(0)),
        ("replacement", hello(0)),
        ("replacement", SummaryReply()),
    )
    request_summary(channel, FIRST, 0, print)
    assert channel.sent[:2] == [("dies", Hello), ("replacement", Hello)]
    peers = ["left over", "worker 1", "dies", "replacement"]
    assert set(channel.sent[2:]) == {(peer, UnknownSender) for peer in peers}


def test_a_peer_of_another_release_is_refused_at_once():
    old = hello(None, VERSIONS | {"protocol version": "2"})
    channel = ScriptedChannel("first", ("old", old), ("worker 0", SummaryReply()))
    request_summary(channel, FIRST, 0, print)
    assert channel.sent == [("old", Refusal)]


def test_a_server_that_joins_is_refused_or_gives_up():
    slot = Slot("server", None, "further")
    with pytest.raises(JobError, match="refused, as it is old"):
        request_summary(ScriptedChannel("me", ("first", Refusal("it is old"))), slot, 9, print)
    with pytest.raises(RunError, match="heard nothing from the coordinator at first"):
        request_summary(ScriptedChannel("me"), slot, 0.01, print)
