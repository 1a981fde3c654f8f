"""The program of each host in test_across_hosts: meet the others, and pass the contract."""

import json
import socket
import sys
from pathlib import Path

from singa_py.comm import Message
from tests.comm.contract import WAIT, Header, Text, arrays_arrive_intact_from_every_peer


def meet(channel, count):
    """Every peer's name. Arrays that come meanwhile are put back."""
    channel.send(channel.first, Message(Text("hello")))
    if channel.me == channel.first:
        peers = [channel.receive(WAIT)[0] for _ in range(count)]
        for peer in peers:
            channel.send(peer, Message(Text(json.dumps(peers))))
    early = []
    while (received := channel.receive(WAIT))[1].arrays:
        early.append(received)
    receive = channel.receive
    channel.receive = lambda timeout: early.pop() if early else receive(timeout)
    return json.loads(received[1].header.text)


def main(count, folder, flags=None):
    if flags is None:
        from singa_py.comm.mpi import MPI, MpiChannel

        channel = MpiChannel(Header, MPI.COMM_WORLD)
    else:
        from singa_py.comm.addresses import over_tcp
        from singa_py.comm.keys import read_key
        from singa_py.comm.zeromq import ZmqChannel

        key = read_key(Path(folder, "key"))
        channel = ZmqChannel(Header, over_tcp(**json.loads(flags), key=key))
    arrays_arrive_intact_from_every_peer(channel, meet(channel, int(count)))
    channel.close(WAIT)
    facts = {"me": channel.me, "node": channel.node, "spans_hosts": channel.spans_hosts}
    Path(folder, f"{socket.gethostname()}.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    main(*sys.argv[1:])
