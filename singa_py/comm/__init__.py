"""Messages between numbered processes. The channels are in `zeromq` and `mpi`."""

from singa_py.comm.channel import Channel
from singa_py.comm.message import Message

__all__ = ["Channel", "Message"]
