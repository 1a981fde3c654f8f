"""The channel between the ranks of an mpirun. Importing this module starts MPI."""

import hashlib
import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

from singa_py.comm.channel import CLOSE_SECONDS, Channel, Peer, this_node
from singa_py.comm.message import ChunkedArray, Codec, H, Message
from singa_py.errors import RunError

_CHUNK, _ENVELOPE = 0, 1
_LARGEST_CHUNK_BYTES = 1 << 30
# MPI sends a large chunk once its receiver asks, and over TCP that request waits behind the
# receiver's own data. Without a window, two hosts would use their link one direction at a time.
_NETWORK_CHUNK_BYTES, _WINDOW_BYTES = 1 << 20, 4 << 20
_YIELD_SECONDS = 0.002
_LONGEST_NAP_SECONDS = 0.001
# On one machine, a waiting peer takes a message within this time, so send before computing.
_HAND_OVER_SECONDS = 0.002
# How often MPI is called during a computation, with and without data under way.
_BUSY_TICK_SECONDS, _IDLE_TICK_SECONDS = 0.0002, 0.002


def wait_until(done: Callable[[], object], timeout: float) -> bool:
    """Poll `done`, and return whether it became true within `timeout`.

    MPI's own waits spin, which starves the awaited rank when cores are short. This wait yields the
    core at first, and then sleeps for a small share of the time already waited.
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


@dataclass(slots=True)
class _Incoming(Generic[H]):
    """A message being received: first its `envelope`, which is None once read, then its chunks."""

    envelope_request: MPI.Request
    envelope: bytearray | None
    chunks: list[tuple[MPI.Message, int]]
    message: Message[H] | None = None
    unasked: deque[tuple[MPI.Message, NDArray[Any]]] = field(default_factory=deque)
    moving: deque[tuple[MPI.Request, int]] = field(default_factory=deque)

    def moving_bytes(self) -> int:
        while self.moving and self.moving[0][0].Test():
            self.moving.popleft()
        return sum(nbytes for _, nbytes in self.moving)

    def is_complete(self) -> bool:
        return self.envelope is None and not self.unasked and not self.moving_bytes()


class MpiChannel(Channel[H]):
    """Sends a message as its arrays in chunks, whose sizes fit MPI's int, and then its envelope.

    The envelope goes last so that the receiver has seen the true size of every chunk before it
    allocates. MPI moves data only inside its calls, so a thread makes them during a computation.
    """

    me: int

    def __init__(
        self, header_type: Any, comm: MPI.Intracomm, chunk_bytes: int | None = None
    ) -> None:
        """Collective over `comm`, as is `close`. Start MPI with THREAD_MULTIPLE."""
        if MPI.Query_thread() < MPI.THREAD_SERIALIZED:
            raise RunError(
                "this MPI does not allow calls from a second thread. Use one built with thread "
                "support, such as that of `pip install mpich`."
            )
        self._comm = comm.Dup()
        self.me, self.first, self.size = comm.Get_rank(), 0, comm.Get_size()
        self.node = this_node()
        own = hashlib.sha256(self.node.encode()).digest()
        nodes = bytearray(len(own) * self.size)
        self._comm.Allgather(own, nodes)
        self.spans_hosts = nodes != own * self.size
        usual_bytes = _NETWORK_CHUNK_BYTES if self.spans_hosts else _LARGEST_CHUNK_BYTES
        self._codec = Codec[H](header_type, None, chunk_bytes or usual_bytes)
        self._window_bytes = _WINDOW_BYTES if self.spans_hosts else math.inf
        self._status = MPI.Status()
        self._lock = threading.Lock()
        self._sending: dict[Peer, deque[list[MPI.Request]]] = {}
        # MPI cannot cancel a send, so the arrays of a forgotten send must stay alive.
        self._forgotten: list[list[MPI.Request]] = []
        # For each sender: chunks that await their envelope, then messages whose data is moving.
        self._announced: dict[int, list[tuple[MPI.Message, int]]] = defaultdict(list)
        self._arriving: dict[int, deque[_Incoming[H]]] = {}
        self._arrived: deque[tuple[int, Message[H]]] = deque()
        self._closed = self._is_computing = False
        self._needs_progress = threading.Event()
        self._progress_thread = threading.Thread(
            target=self._keep_advancing, name="mpi", daemon=True
        )
        self._progress_thread.start()

    def send(self, to: Peer, message: Message[H]) -> None:
        envelope, chunks = self._codec.encode(None, message)
        with self._lock:
            if self._closed or not isinstance(to, int) or not 0 <= to < self.size:
                return
            requests = [self._comm.Isend((chunk, MPI.BYTE), to, _CHUNK) for chunk in chunks]
            requests.append(self._comm.Isend(envelope, to, _ENVELOPE))
            if not MPI.Request.Testall(requests):
                self._sending.setdefault(to, deque()).append(requests)
                if self._is_computing:
                    self._needs_progress.set()

    def receive(self, timeout: float) -> tuple[Peer, Message[H]] | None:
        if self._arrived or self._advance_until(lambda: self._arrived, timeout):
            return self._arrived.popleft()
        return None

    @contextmanager
    def computing(self) -> Iterator[None]:
        if self._sending and not self.spans_hosts:
            self._advance_until(lambda: not self._sending, _HAND_OVER_SECONDS)
        # On one machine a receive is a copy on this core, so doing it early gains nothing.
        if self._sending or self.spans_hosts:
            self._needs_progress.set()
        self._is_computing = True
        try:
            yield
        finally:
            self._is_computing = False
            self._needs_progress.clear()

    def forget(self, peer: Peer) -> None:
        with self._lock:
            self._forgotten += self._sending.pop(peer, ())

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        deadline = time.monotonic() + timeout
        with self._lock:
            if self._closed:
                return
            self._closed = True
        self._needs_progress.set()
        self._progress_thread.join()
        if self._advance_until(lambda: not self._sending, timeout):
            # Go on receiving until all have closed, or a late send to this rank would never end.
            everyone = self._comm.Ibarrier()
            if self._advance_until(everyone.Test, deadline - time.monotonic()):
                self._comm.Free()

    def _keep_advancing(self) -> None:
        while self._needs_progress.wait() and not self._closed:
            busy = self._sending or self._arriving
            time.sleep(_BUSY_TICK_SECONDS if busy else _IDLE_TICK_SECONDS)
            if self._needs_progress.is_set():
                self._advance()

    def _advance_until(self, done: Callable[[], object], timeout: float) -> bool:
        def advance() -> object:
            self._advance()
            return done()

        return wait_until(advance, timeout)

    def _advance(self) -> None:
        """Make progress both ways: a large send completes only when its receiver asks for it."""
        with self._lock:
            self._start_arrivals()
            if self._arriving:
                self._finish_arrivals()
            if self._sending:
                self._finish_sends()

    def _finish_sends(self) -> None:
        for peer, queue in list(self._sending.items()):
            while queue and MPI.Request.Testall(queue[0]):
                queue.popleft()
            if not queue:
                del self._sending[peer]

    def _start_arrivals(self) -> None:
        status = self._status
        while part := self._comm.Improbe(status=status):
            sender, nbytes = status.Get_source(), status.Get_count()
            if status.Get_tag() == _CHUNK:
                self._announced[sender].append((part, nbytes))
                continue
            envelope = bytearray(nbytes)
            incoming: _Incoming[H] = _Incoming(
                part.Irecv(envelope), envelope, self._announced.pop(sender, [])
            )
            self._arriving.setdefault(sender, deque()).append(incoming)

    def _finish_arrivals(self) -> None:
        for sender, queue in list(self._arriving.items()):
            self._ask_for_chunks(queue)
            while queue and queue[0].is_complete():
                if (message := queue.popleft().message) is not None:
                    self._arrived.append((sender, message))
            if not queue:
                del self._arriving[sender]

    def _ask_for_chunks(self, queue: deque[_Incoming[H]]) -> None:
        """Keep a window of one sender's chunks moving, whichever messages they belong to."""
        room = self._window_bytes
        for incoming in queue:
            if incoming.envelope is not None:
                if not incoming.envelope_request.Test():
                    return
                self._open(incoming, incoming.envelope)
            room -= incoming.moving_bytes()
            while incoming.unasked and room > 0:
                chunk, target = incoming.unasked.popleft()
                incoming.moving.append((chunk.Irecv((target, MPI.BYTE)), target.nbytes))
                room -= target.nbytes
            if room <= 0:
                return

    def _open(self, incoming: _Incoming[H], data: bytearray) -> None:
        """Give each chunk its place: in the arrays, or in scratch space for a bad envelope."""
        sizes = [size for _, size in incoming.chunks]
        envelope = self._codec.decode(data, sizes)
        targets: list[NDArray[Any]] = []
        if envelope is None:
            targets = [np.empty(size, np.uint8) for size in sizes]
        else:
            arrays = []
            for part in envelope.arrays:
                if isinstance(part, ChunkedArray):
                    part = np.empty(part.length, part.dtype)
                    targets += self._codec.cut(part)
                arrays.append(part)
            incoming.message = Message(envelope.header, tuple(arrays))
        incoming.envelope = None
        incoming.unasked.extend(zip((chunk for chunk, _ in incoming.chunks), targets, strict=True))
