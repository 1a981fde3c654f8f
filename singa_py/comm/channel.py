"""What every transport promises."""

import os
import socket
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from singa_py.comm.message import H, Message

Peer = int | str
"""A rank under MPI. Under ZeroMQ, a process's address and a nonce that no successor repeats."""

CLOSE_SECONDS = 3.0


class Channel(Protocol[H]):
    """One process's link to all others, and to itself. Times are seconds.

    Any thread may send; the other methods are for one thread.
    """

    me: Peer
    first: Peer
    """Where the coordinator listens, whichever process that is by now. On that process, `me`."""
    node: str
    """Equal for the processes of one machine, and for no others."""
    spans_hosts: bool
    """Whether peers may be on other machines."""

    def send(self, to: Peer, message: Message[H]) -> None:
        """Queue a message without waiting. Those from one process to another keep their order.

        The arrays are not copied. The channel refers to each until it has left, and it must stay
        unchanged for that long. A message to a name that cannot be used is dropped.
        """

    def receive(self, timeout: float) -> tuple[Peer, Message[H]] | None:
        """The next sender and message, or None after `timeout`. Malformed messages are dropped.

        The arrays are aligned for their type, writable and the caller's to keep.
        """

    def computing(self) -> AbstractContextManager[None]:
        """Wraps a long computation, during which traffic goes on moving in both directions."""

    def forget(self, peer: Peer) -> None:
        """Give up on whatever is queued for `peer`. A later `send` to it starts afresh."""

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Deliver what was sent, giving up on it after `timeout`. Later sends are dropped."""


def this_node() -> str:
    """Names this machine. On Linux, where host names may repeat, a network namespace is one."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
