"""The interface that the ZeroMQ and MPI transports share."""

import os
import socket
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from singa_py.comm.message import H, Message

Peer = int | str
"""A rank under MPI. Under ZeroMQ, an address plus a nonce that is new for each process."""

CLOSE_SECONDS = 3.0


class Channel(Protocol[H]):
    """One process's link to all others, and to itself. Times are seconds.

    Any thread may send; the other methods are for one thread.
    """

    me: Peer
    first: Peer
    """The coordinator's address, which survives its restarts. On the coordinator, `me`."""
    node: str
    """Equal for the processes of one machine, and for no others."""
    spans_hosts: bool
    """Whether peers may be on other machines."""

    def send(self, to: Peer, message: Message[H]) -> None:
        """Queue a message without waiting. Messages between two processes keep their order.

        The arrays are not copied, so they must not change while the channel holds a reference to
        them. A message to an unusable address is dropped.
        """

    def receive(self, timeout: float) -> tuple[Peer, Message[H]] | None:
        """The next sender and message, or None after `timeout`. Malformed messages are dropped.

        The arrays are aligned for their type, writable and the caller's to keep.
        """

    def computing(self) -> AbstractContextManager[None]:
        """Wrap a long computation in this, so that sends and receives keep making progress."""

    def forget(self, peer: Peer) -> None:
        """Give up on whatever is queued for `peer`. A later `send` to it starts afresh."""

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Deliver what was sent, giving up on it after `timeout`. Later sends are dropped."""


def this_node() -> str:
    """An id of this machine. On Linux, each network namespace counts as a machine."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()
