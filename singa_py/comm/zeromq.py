"""The channel without MPI: ZeroMQ, over TCP or over sockets in a private folder."""

import errno
import math
import resource
import secrets
import socket
import threading
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Annotated, Any

import msgspec
import numpy as np
import zmq
from numpy.typing import NDArray

from singa_py.comm.addresses import Address, Endpoints, Tcp
from singa_py.comm.channel import CLOSE_SECONDS, Channel, Peer, this_node
from singa_py.comm.curve import Curve, HandshakeMonitor
from singa_py.comm.message import ChunkedArray, Codec, H, Message
from singa_py.errors import JobError

# ZeroMQ allocates what a frame claims even before its sender has shown a key, so frames on TCP
# are small. In a private folder they are large, since an array in one frame needs no copy.
_TCP_FRAME_BYTES, _IPC_FRAME_BYTES = 4 << 20, 1 << 30
_CURVE_OVERHEAD_BYTES = 64
# Polls take milliseconds in a C int, which a very long timeout would overflow.
_LONGEST_POLL_SECONDS = 3600.0
_PROBE_SECONDS = 0.05
_LOOK_UP_SECONDS = 2.0
# A peer takes three descriptors.
_MOST_FILES = 10_240
# Marks a coordinator's nonce. Peers reach it at their --join address, not the one in its name.
_FIRST = "first-"
# The sender's name and the receiver's nonce. An empty nonce matches any process at the address.
_Route = tuple[Annotated[str, msgspec.Meta(max_length=200)], str]
# Plain ints, since arithmetic on pyzmq's enums takes as long as a send.
_LAST, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class ZmqChannel(Channel[H]):
    """Each process pulls from one socket and pushes to one for each peer.

    Unlike ROUTER, PUSH keeps messages for a peer that has not started yet. The queues have no
    limit, so nothing blocks: the protocol above bounds what is in flight.
    """

    me: str
    first: str
    bound: str
    """Where this process listens. A replacement for the coordinator passes it as `bind`."""
    advertised: str
    """Where peers are told to connect. The coordinator's is what others pass as `join`."""

    def __init__(
        self, header_type: Any, endpoints: Endpoints, chunk_bytes: int | None = None
    ) -> None:
        """`endpoints` comes from `in_folder` or `over_tcp`.

        Processes may start in any order. Raises JobError if the address cannot be bound, and
        `receive` raises it if the coordinator refuses the key.
        """
        bind, advertise, join, key, _ = self._endpoints = endpoints
        frame_bytes = _TCP_FRAME_BYTES if isinstance(bind, Tcp) else _IPC_FRAME_BYTES
        self._codec = Codec[H](header_type, _Route, chunk_bytes or frame_bytes)
        self._context = _make_context()
        self._curve = Curve(self._context, key) if key else None
        self._lock = threading.Lock()
        self._links: dict[Peer, tuple[zmq.Socket[bytes], Address]] = {}
        self._inbox = self._context.socket(zmq.PULL)
        self._inbox.maxmsgsize = frame_bytes + _CURVE_OVERHEAD_BYTES
        self._listen(bind)
        if isinstance(bind, Tcp) and isinstance(advertise, Tcp):
            port = int(self._inbox.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
            bind, advertise = Tcp(bind.ip, port), Tcp(advertise.ip, advertise.port or port)
        self.bound, self.advertised = str(bind), str(advertise)
        self._nonce = ("" if join else _FIRST) + secrets.token_hex(8)
        self.me = f"{advertise}#{self._nonce}"
        self.first = str(join) if join else self.me
        self.node = this_node()
        self.spans_hosts = isinstance(bind, Tcp) and not bind.ip.is_loopback
        self._quiet_since = time.monotonic()
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        if join:
            outbox = self._make_outbox(self.first, join)
            self._handshakes = HandshakeMonitor(outbox, self.first, key is not None)
            self._poller.register(self._handshakes.events, zmq.POLLIN)
            outbox.connect(self.first)

    def send(self, to: Peer, message: Message[H]) -> None:
        if not isinstance(to, str):
            return
        address, mark, nonce = to.rpartition("#")
        if not mark or "/" in nonce:  # A folder's name may contain # too.
            address, nonce = to, ""
        elif nonce.startswith(_FIRST):
            to = self.first
            address = self.advertised
        envelope, chunks = self._codec.encode((self.me, nonce), message)
        with self._lock:
            link = self._links.get(to)
            outbox = link[0] if link else self._connect(to, address)
            if outbox is None:
                return
            try:
                left = len(chunks)
                outbox.send(envelope, _MORE if left else _LAST)
                for chunk in chunks:
                    left -= 1
                    outbox.send(chunk.data, _MORE if left else _LAST, copy=False)
            except zmq.Again:
                # ZeroMQ never redials an address that answered in another protocol.
                self._drop(to)

    def receive(self, timeout: float) -> tuple[Peer, Message[H]] | None:
        deadline = time.monotonic() + timeout
        while True:
            ready = self._poller.poll(math.ceil(1000 * min(max(timeout, 0), _LONGEST_POLL_SECONDS)))
            for source, _ in ready:
                if source is not self._inbox:
                    self._handshakes.read()
                elif received := self._read():
                    self._quiet_since = time.monotonic()
                    return received
            if self._endpoints.join_name:
                self._follow_name()
            timeout = deadline - time.monotonic()
            if timeout <= 0:
                return None

    def computing(self) -> AbstractContextManager[None]:
        """ZeroMQ's own thread keeps the traffic moving."""
        return nullcontext()

    def forget(self, peer: Peer) -> None:
        with self._lock:
            self._drop(peer)

    def close(self, timeout: float = CLOSE_SECONDS) -> None:
        deadline = time.monotonic() + min(timeout, _LONGEST_POLL_SECONDS)
        with self._lock:
            if self._context.closed:
                return
            for outbox, address in self._links.values():
                left = deadline - time.monotonic()
                outbox.linger = (
                    0 if left <= 0 or _has_no_listener(address) else math.ceil(1000 * left)
                )
            self._links.clear()
            if self._curve:
                self._curve.stop()
            self._context.destroy()

    def _follow_name(self) -> None:
        """After a silence, look the coordinator up again: it may be back at another address."""
        if time.monotonic() - self._quiet_since < _LOOK_UP_SECONDS:
            return
        if moved := self._endpoints.moved_join():
            with self._lock:
                outbox, before = self._links[self.first]
                with suppress(zmq.ZMQError):  # ZeroMQ may have given up on that address itself
                    outbox.disconnect(str(before))
                outbox.connect(str(moved))
                self._links[self.first] = outbox, moved
                self._endpoints = self._endpoints._replace(join=moved)
        self._quiet_since = time.monotonic()

    def _listen(self, address: Address) -> None:
        if self._curve:
            self._curve.secure_inbox(self._inbox)
        self._inbox.ipv6 = isinstance(address, Tcp) and address.ip.version == 6
        try:
            self._inbox.bind(str(address))
        except zmq.ZMQError as error:
            self.close()
            cure = {
                errno.EADDRINUSE: " Give --bind another port, or none for a free one.",
                errno.EADDRNOTAVAIL: " Give --bind an address or an interface of this machine.",
                errno.EACCES: " Give --bind a port above 1023.",
            }.get(error.errno or 0, "")
            cause = zmq.strerror(error.errno or 0)
            raise JobError(f"cannot listen on {address}: {cause}.{cure}") from None

    def _connect(self, peer: str, text: str) -> zmq.Socket[bytes] | None:
        address = self._endpoints.reachable(text)
        if address is None or self._context.closed:
            return None
        outbox = self._make_outbox(peer, address)
        try:
            outbox.connect(str(address))
        except zmq.ZMQError:
            self._drop(peer)
            return None
        return outbox

    def _make_outbox(self, peer: str, address: Address) -> zmq.Socket[bytes]:
        outbox = self._context.socket(zmq.PUSH)
        outbox.ipv6 = isinstance(address, Tcp) and address.ip.version == 6
        # No handshake timeout: a frozen peer must not look as if it refused our key.
        outbox.handshake_ivl = 0
        outbox.maxmsgsize = _TCP_FRAME_BYTES
        if self._curve:
            self._curve.secure_outbox(outbox)
        self._links[peer] = outbox, address
        return outbox

    def _drop(self, peer: Peer) -> None:
        # The socket to the coordinator stays: it is monitored, and a replacement has that address.
        if peer in self._links and not (peer == self.first and self._endpoints.join):
            self._links.pop(peer)[0].close()

    def _read(self) -> tuple[Peer, Message[H]] | None:
        frame = head = self._inbox.recv(copy=False)
        chunks = []
        while frame.more:
            frame = self._inbox.recv(copy=False)
            chunks.append(frame.buffer)
        envelope = self._codec.decode(head.buffer, [chunk.nbytes for chunk in chunks])
        if envelope is None:
            return None
        (sender, nonce), header, parts = envelope
        if nonce and nonce != self._nonce:
            return None
        arrays = [_join(part, chunks) if isinstance(part, ChunkedArray) else part for part in parts]
        return sender, Message(header, tuple(arrays))


def _make_context() -> "zmq.Context[zmq.Socket[bytes]]":
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _MOST_FILES:
        wanted = _MOST_FILES if hard == resource.RLIM_INFINITY else min(hard, _MOST_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    context = zmq.Context()
    context.set(zmq.MAX_SOCKETS, _MOST_FILES)
    context.setsockopt(zmq.SNDHWM, 0)
    context.setsockopt(zmq.RCVHWM, 0)
    context.setsockopt(zmq.LINGER, 0)
    context.setsockopt(zmq.BACKLOG, 1024)
    context.setsockopt(zmq.RECONNECT_IVL, 10)
    context.setsockopt(zmq.RECONNECT_IVL_MAX, 100)
    return context


def _join(array: ChunkedArray, chunks: list[memoryview]) -> NDArray[Any]:
    own = chunks[array.chunks]
    whole = np.frombuffer(own[0] if len(own) == 1 else np.concatenate(own).data, array.dtype)
    # A small frame lies at any offset of ZeroMQ's read buffer, so it may be misaligned.
    return whole if whole.flags.aligned else whole.copy()


def _has_no_listener(address: Address) -> bool:
    """Probe the address. ZeroMQ does not tell, and would wait for a dead peer to return."""
    try:
        if isinstance(address, Tcp):
            socket.create_connection((str(address.ip), address.port), _PROBE_SECONDS).close()
        else:
            with socket.socket(socket.AF_UNIX) as probe:
                probe.settimeout(_PROBE_SECONDS)
                probe.connect(str(address.path))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return False
