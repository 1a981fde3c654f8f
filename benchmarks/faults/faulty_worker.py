"""`singa-py` on a faulty machine: `python -m benchmarks.faults.faulty_worker worker --join RUN`.

Its workers flip the lowest bit of one value of every gradient that they send.
"""

import os
from typing import Any


def main() -> None:
    # With BLAS threads the launcher could not fork, and its children would lack the patch.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    from unittest import mock

    from singa_py.comm import Message, Peer
    from singa_py.comm.zeromq import ZmqChannel
    from singa_py.launch.cli import commands
    from singa_py.step.protocol import Push

    send = ZmqChannel.send

    def send_wrongly(channel: ZmqChannel[Any], to: Peer, message: Message[Any]) -> None:
        _, _, body = message.header
        if isinstance(body, Push) and body.shard == body.bucket == 0:
            gradient, *rest = message.arrays
            gradient = gradient.copy()
            gradient.view("u4")[:1] ^= 1
            message = Message(message.header, (gradient, *rest))
        send(channel, to, message)

    with mock.patch.object(ZmqChannel, "send", send_wrongly):
        commands.main()


if __name__ == "__main__":
    main()
