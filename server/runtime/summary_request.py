"""Before it joins, a dedicated server asks for the `Summary` of the data instead of reading it."""

import os
import socket
import time
from collections.abc import Callable, Sequence

from singa_py.comm import Channel, Message, Peer
from singa_py.job.building.summary import Summary
from singa_py.server.roster import VERSIONS
from singa_py.server.runtime.node import Silence, module_reply, refused
from singa_py.step.layout import Slot
from singa_py.step.protocol import Header, Hello, Refusal, SummaryReply, UnknownSender

_ASK_AGAIN_SECONDS = 2.0


def request_summary(
    channel: Channel[Header],
    slot: Slot,
    timeout: float,
    notify: Callable[[str], None],
    inputs: Sequence[str] = (),
) -> Summary | None:
    """None if the summary cannot be sent, and the server must read the data after all.

    A server asks the coordinator. The coordinator's own server asks worker 0, which the same
    command started. Any other worker may be left over from another job. Meanwhile it answers
    those that need the module among its job's `inputs`, as worker 0 may be one of them.
    """
    place = socket.gethostname(), channel.node, os.getpid()
    request: Message[Header] = Message((0, 0, Hello(VERSIONS, slot, *place, 0, wants_summary=True)))
    hello_again: Message[Header] = Message((0, 0, UnknownSender()))
    silence = Silence(channel.first, timeout, notify)
    silence.end(time.monotonic())
    waiting: set[Peer] = set()
    while True:
        # Our own command's workers may read for any length of time, as its supervisor watches them.
        if slot.number is None:
            silence.check(time.monotonic())
        if channel.me != channel.first:
            channel.send(channel.first, request)
        if (received := channel.receive(_ASK_AGAIN_SECONDS)) is None:
            continue
        sender, message = received
        match message.header[2]:
            case SummaryReply():
                for peer in waiting:  # their Hello came too early to be answered
                    channel.send(peer, hello_again)
                encoded = message.arrays[0].tobytes()
                return Summary.decode(encoded) if encoded else None
            case Refusal() as refusal:
                raise refused(refusal)
            case Hello(identity=identity) if not VERSIONS.items() <= identity.items():
                # A peer of another release would not understand a later request to say Hello.
                reason = "its version is not the run's. Give every host the same singa-py."
                channel.send(sender, Message((0, 0, Refusal(reason))))
            case Hello(wants_module=True):
                channel.send(sender, module_reply(inputs))
            case Hello(slot=theirs) if sender not in waiting:
                waiting.add(sender)
                if (theirs.role, theirs.number) == ("worker", 0):
                    channel.send(sender, request)
