"""Turns --bind, --advertise, --join and --key into each process's `Route`."""

import os
import socket
from pathlib import Path

from singa_py.comm.addresses import Endpoints, Tcp, in_folder, over_tcp
from singa_py.comm.keys import Key, read_key
from singa_py.errors import JobError
from singa_py.launch.specs import NetworkFlags, Route
from singa_py.launch.supervise.discovery import names_folder, read_address


def to_listen(network: NetworkFlags) -> Route:
    """The coordinator's route. A free port is chosen once, so that a replacement reuses it."""
    key = _key(network)
    bind, advertise, *_ = over_tcp(bind=network.bind, advertise=network.advertise, key=key)
    assert isinstance(bind, Tcp) and isinstance(advertise, Tcp)
    port = bind.port or _free_port(bind)
    bind, advertise = Tcp(bind.ip, port), Tcp(advertise.ip, advertise.port or port)
    return Route(bind=str(bind), advertise=str(advertise), secret=key.secret.hex() if key else None)


def to_join(network: NetworkFlags) -> Route:
    """The route of a process that joins. `--join` is an address, or a running job's folder."""
    assert network.join is not None
    join = read_address(Path(network.join)) if names_folder(network.join) else network.join
    if join.startswith("ipc://"):
        return _to_join_privately(network, Path(join.removeprefix("ipc://")))
    key = _key(network)
    *addresses, _, name = over_tcp(
        join=join, bind=network.bind, advertise=network.advertise, key=key
    )
    bind, advertise, join = map(str, addresses)
    return Route(None, bind, advertise, join, key.secret.hex() if key else None, name)


def endpoints(route: Route, coordinates: bool) -> Endpoints:
    if route.sockets:
        return in_folder(Path(route.sockets), coordinates=coordinates)
    key = Key(bytes.fromhex(route.secret)) if route.secret else None
    found = over_tcp(join=route.join, bind=route.bind, advertise=route.advertise, key=key)
    return found._replace(join_name=route.join_name)


def _to_join_privately(network: NetworkFlags, sockets: Path) -> Route:
    if network.bind or network.advertise or network.key_file:
        raise JobError(
            f"--join {network.join}: that job uses private sockets, so leave out --bind, "
            "--advertise and --key. To be joined over the network, it needs --bind itself."
        )
    if not os.access(sockets / "first", os.W_OK):
        raise JobError(
            f"--join {network.join}: that job has ended, or belongs to another user or machine. "
            "To be joined from elsewhere, it needs --bind."
        )
    return Route(sockets=str(sockets))


def _key(network: NetworkFlags) -> Key | None:
    return None if network.key_file is None else read_key(Path(network.key_file))


def _free_port(address: Tcp) -> int:
    try:
        with socket.socket(socket.AF_INET if address.ip.version == 4 else socket.AF_INET6) as probe:
            probe.bind((str(address.ip), 0))
            return int(probe.getsockname()[1])
    except OSError as error:
        raise JobError(
            f"cannot listen on {address.ip}: {error.strerror}. "
            "Give --bind an address or an interface of this machine."
        ) from None
