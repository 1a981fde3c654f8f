"""Messages between the processes of a job. The channels are in `zeromq` and `mpi`."""

from singa_py.comm.channel import Channel as Channel
from singa_py.comm.channel import Peer as Peer
from singa_py.comm.message import Message as Message

__all__: list[str] = []
