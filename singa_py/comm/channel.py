"""What every transport promises."""

from typing import Protocol

from singa_py.comm.message import H, Message

CLOSE_SECONDS = 10.0


class Channel(Protocol[H]):
    """One rank's link to all `size` ranks, itself included. For one thread; times are seconds."""

    rank: int
    size: int

    def send(self, to: int, message: Message[H]) -> None:
        """Queue a message without waiting. Those from one rank to another keep their order.

        The arrays are not copied: leave them unchanged until `flush` has returned.
        """

    def flush(self, timeout: float) -> None:
        """Wait until every array sent so far may be changed again.

        Ranks that flush at the same time do not block each other. Raises TimeoutError, naming the
        rank that has not taken its message.
        """

    def receive(self, timeout: float) -> tuple[int, Message[H]] | None:
        """The next sender and message, or None after `timeout`. Malformed messages are dropped.

        The arrays are aligned for their type, writable and the caller's to keep.
        """

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        """Deliver what was sent, giving up on it after `timeout`, and let go of the transport."""
