"""CURVE encryption, which keeps out any process that lacks the job's key.

Both ends of every connection use the same key pair, which is derived from the job's secret.
"""

import zmq
from zmq.utils import z85
from zmq.utils.monitor import recv_monitor_message

from singa_py.comm.keys import Key
from singa_py.errors import JobError

# A server hangs up silently on a wrong key, but also when it dies, so one hang-up proves nothing.
_MOST_HANG_UPS = 5


class Curve:
    """Construct it before binding: with no authenticator running, CURVE admits any client."""

    def __init__(self, context: "zmq.Context[zmq.Socket[bytes]]", key: Key) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # Imports asyncio, which is slow.

        self._secret = z85.encode(key.secret)
        self._public = zmq.curve_public(self._secret)
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.configure_curve_callback(credentials_provider=self)
        self._authenticator.start()

    def callback(self, domain: str, client: bytes) -> bool:
        """Called by the authenticator: may the owner of this public key connect?"""
        return client == self._public

    def secure_inbox(self, inbox: zmq.Socket[bytes]) -> None:
        inbox.curve_secretkey = self._secret
        inbox.curve_server = True

    def secure_outbox(self, outbox: zmq.Socket[bytes]) -> None:
        outbox.curve_secretkey = self._secret
        outbox.curve_publickey = outbox.curve_serverkey = self._public

    def stop(self) -> None:
        self._authenticator.stop()


class HandshakeMonitor:
    """Detects that the coordinator refuses our key. Construct it before `outbox` connects."""

    def __init__(self, outbox: zmq.Socket[bytes], address: str, has_key: bool) -> None:
        self._address, self._has_key = address, has_key
        self._hang_ups = 0
        self.events = outbox.get_monitor_socket(
            zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
            | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
        )

    def read(self) -> None:
        """Read one of `events`. Raises JobError once it is clear that the coordinator refuses."""
        event = recv_monitor_message(self.events)["event"]
        if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
            self._hang_ups = 0
            return
        self._hang_ups += 1
        if event == zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL and self._hang_ups < _MOST_HANG_UPS:
            return
        cause = (
            "the server has another key, or none. Give both the same file with --key"
            if self._has_key
            else "the server wants the job's key. Give its file with --key"
        )
        raise JobError(
            f"{self._address} refused this process: {cause}. "
            "If that is no singa-py server's address, change --join."
        )
