"""The channel between the ranks of an mpirun. Importing this module starts MPI."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from singa_py.comm.channel import CLOSE_SECONDS, Channel
from singa_py.comm.message import Codec, H, Message

_CHUNK, _ENVELOPE = 0, 1
_YIELD_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 0.001


def wait_until(done: Callable[[], object], timeout: float) -> bool:
    """Poll `done`, and say whether it came true in time.

    MPI's own waits spin, which starves the rank being waited for when cores are short. This one
    offers the core to others at first, then naps for a small share of the time already waited.
    """
    start = time.monotonic()
    while not done():
        waited = time.monotonic() - start
        if waited >= timeout:
            return False
        if waited < _YIELD_SECONDS:
            os.sched_yield()
        else:
            time.sleep(min(waited / 100, _LONGEST_NAP_SECONDS))
    return True


class MpiChannel(Channel[H]):
    """Sends a message as its arrays in chunks, whose sizes fit MPI's int, and then its envelope.

    The envelope goes last so that the receiver has seen the true size of every chunk before it
    allocates. Making the channel and closing it are collective over `comm`.
    """

    def __init__(self, header_type: Any, comm: MPI.Intracomm, chunk_bytes: int = 1 << 30) -> None:
        self._comm = comm.Dup()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._codec = Codec[H](header_type, self.rank, self.size)
        self._chunk_bytes = chunk_bytes
        self._status = MPI.Status()
        self._sending: deque[tuple[int, list[MPI.Request]]] = deque()
        # For each sender: chunks that await their envelope, then messages whose data is moving.
        self._announced: dict[int, list[tuple[MPI.Message, int]]] = defaultdict(list)
        self._arriving: dict[int, deque[tuple[list[MPI.Request], Message[H] | None]]] = {}
        self._arrived: deque[tuple[int, Message[H]]] = deque()

    def send(self, to: int, message: Message[H]) -> None:
        envelope = self._codec.encode(to, message)
        requests = [self._comm.Isend(chunk, to, _CHUNK) for chunk in self._chunks(message.arrays)]
        requests.append(self._comm.Isend(envelope, to, _ENVELOPE))
        self._sending.append((to, requests))
        self._all_sent()

    def flush(self, timeout: float) -> None:
        if not self._all_sent() and not self._advance_until(self._all_sent, timeout):
            to = self._sending[0][0]
            raise TimeoutError(f"rank {to} did not take a message within {timeout:g} s")

    def receive(self, timeout: float) -> tuple[int, Message[H]] | None:
        if self._arrived or self._advance_until(lambda: self._arrived, timeout):
            return self._arrived.popleft()
        return None

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        deadline = time.monotonic() + timeout
        if self._advance_until(self._all_sent, timeout):
            # Go on receiving until all have closed, or a late send to this rank would never end.
            everyone = self._comm.Ibarrier()
            if self._advance_until(everyone.Test, deadline - time.monotonic()):
                self._comm.Free()

    def _chunks(self, arrays: Iterable[NDArray[Any]]) -> list[NDArray[np.uint8]]:
        return [
            array.view(np.uint8)[start : start + self._chunk_bytes]
            for array in arrays
            for start in range(0, array.nbytes, self._chunk_bytes)
        ]

    def _all_sent(self) -> bool:
        while self._sending and MPI.Request.Testall(self._sending[0][1]):
            self._sending.popleft()
        return not self._sending

    def _advance_until(self, done: Callable[[], object], timeout: float) -> bool:
        """Every wait also receives: a large send ends only once its receiver has asked for it."""

        def advance() -> object:
            self._start_arrivals()
            self._finish_arrivals()
            return done()

        return wait_until(advance, timeout)

    def _start_arrivals(self) -> None:
        status = self._status
        while part := self._comm.Improbe(status=status):
            sender, nbytes = status.Get_source(), status.Get_count()
            if status.Get_tag() == _CHUNK:
                self._announced[sender].append((part, nbytes))
                continue
            envelope = bytearray(nbytes)
            part.Recv(envelope)
            chunks = self._announced.pop(sender, [])
            message, targets = self._allocate(envelope, [size for _, size in chunks])
            requests = [chunk.Irecv(to) for (chunk, _), to in zip(chunks, targets, strict=True)]
            self._arriving.setdefault(sender, deque()).append((requests, message))

    def _allocate(
        self, data: bytearray, sizes: list[int]
    ) -> tuple[Message[H] | None, list[NDArray[np.uint8]]]:
        """An unfilled message and the place of each chunk; if malformed, None and scrap space."""
        envelope = self._codec.decode(data)
        if envelope is not None and sum(envelope.nbytes) == sum(sizes):
            arrays = tuple(
                np.empty(nbytes // dtype.itemsize, dtype)
                for dtype, nbytes in zip(envelope.dtypes, envelope.nbytes, strict=True)
            )
            targets = self._chunks(arrays)
            if [target.size for target in targets] == sizes:
                return Message(envelope.header, arrays), targets
        return None, [np.empty(size, np.uint8) for size in sizes]

    def _finish_arrivals(self) -> None:
        for sender, queue in list(self._arriving.items()):
            while queue and MPI.Request.Testall(queue[0][0]):
                _, message = queue.popleft()
                if message is not None:
                    self._arrived.append((sender, message))
            if not queue:
                del self._arriving[sender]
