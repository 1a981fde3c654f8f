"""Before it joins a job that trains a PyTorch module, a process asks for the stored module.

So only the coordinator's command imports the module, and all others have the very same one.
"""

import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from singa_py.comm import Channel, Message
from singa_py.errors import JobError
from singa_py.server.roster import VERSIONS
from singa_py.server.runtime.node import Silence, refused
from singa_py.step.layout import Slot
from singa_py.step.protocol import Header, Hello, ModuleReply, Refusal

_ASK_AGAIN_SECONDS = 30.0  # seldom, since a coordinator that was only busy answers every request


def request_module(
    channel: Channel[Header], slot: Slot, timeout: float, notify: Callable[[str], None], path: Path
) -> None:
    """Write the coordinator's module to `path`."""
    place = socket.gethostname(), channel.node, os.getpid()
    request: Message[Header] = Message((0, 0, Hello(VERSIONS, slot, *place, 0, wants_module=True)))
    silence, asked_at = Silence(channel.first, timeout, notify), -math.inf
    silence.end(time.monotonic())
    while True:
        # Rank 0 may import for any length of time, as mpirun ends all ranks if it fails.
        if slot.number is None:
            silence.check(time.monotonic())
        if time.monotonic() - asked_at > _ASK_AGAIN_SECONDS:
            channel.send(channel.first, request)
            asked_at = time.monotonic()
        if (received := channel.receive(1.0)) is None:
            continue
        message = received[1]
        match message.header[2]:
            case ModuleReply() if message.arrays:
                path.write_bytes(message.arrays[0].data)
                return
            case ModuleReply():
                raise JobError("model.torch: the run trains no module. Give it the run's own job.")
            case Refusal() as refusal:
                raise refused(refusal)
