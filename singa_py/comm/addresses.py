"""Parses --bind, --advertise and --join into the endpoints of a ZeroMQ channel."""

import os
import re
import secrets
import socket
import tempfile
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import NamedTuple

from singa_py.comm.keys import Key
from singa_py.errors import JobError

# A socket's path holds 103 bytes on macOS and 107 on Linux; this leaves room for folder and file.
_LONGEST_PARENT = 75
_LOOPBACK = IPv4Address("127.0.0.1")
_HOST_AND_PORT = re.compile(r"(?:\[([^\]]+)\]|([^\s:/\[\]]*))(?::([0-9]{1,5}|\*))?")

Ip = IPv4Address | IPv6Address


class Tcp(NamedTuple):
    ip: Ip
    port: int
    """0 means any free port."""

    def __str__(self) -> str:
        host = f"[{self.ip}]" if self.ip.version == 6 else self.ip
        return f"tcp://{host}:{self.port}"


class Ipc(NamedTuple):
    path: Path

    def __str__(self) -> str:
        return f"ipc://{self.path}"


Address = Tcp | Ipc


class Endpoints(NamedTuple):
    """Where a process listens, and whom it joins. Made by `in_folder` or `over_tcp`."""

    bind: Address
    advertise: Address
    join: Address | None
    """None on the coordinator's process."""
    key: Key | None = None
    join_name: str | None = None
    """The host name that `join` was looked up from."""

    def moved_join(self) -> Tcp | None:
        """The coordinator's new address, if its name no longer leads to the old one."""
        if self.join_name and isinstance(self.join, Tcp):
            with suppress(OSError):
                ips = [ip for ip in _look_up(self.join_name) if ip.version == self.join.ip.version]
                if ips and self.join.ip not in ips:
                    return Tcp(min(ips, key=lambda ip: ip.is_loopback), self.join.port)
        return None

    def reachable(self, text: str) -> Address | None:
        """Parse the address in a peer's name. None if this process must not connect to it."""
        if isinstance(self.bind, Ipc):
            folder, _, name = text.rpartition("/")
            ours = folder == f"ipc://{self.bind.path.parent}" and re.fullmatch(
                "[0-9a-z]{1,9}", name
            )
            return Ipc(self.bind.path.with_name(name)) if ours else None
        with suppress(ValueError):
            host, port = _split(text)
            address = Tcp(ip_address(host), port)
            if port and not address.ip.is_unspecified and (self.key or address.ip.is_loopback):
                return address
        return None


def make_socket_folder() -> Path:
    """A new folder that only this user can enter, for one job. The caller removes it."""
    parent = tempfile.gettempdir()
    # ZeroMQ takes addresses as UTF-8 text, which not every path is.
    usable = len(os.fsencode(parent)) <= _LONGEST_PARENT and parent.isprintable()
    return Path(tempfile.mkdtemp(prefix="singa-py-", dir=parent if usable else "/tmp"))


def in_folder(folder: Path, *, coordinates: bool) -> Endpoints:
    """The endpoints of a process of a one-machine job. `folder` is from `make_socket_folder`."""
    first = Ipc(folder / "first")
    own = first if coordinates else Ipc(folder / secrets.token_hex(4))
    return Endpoints(own, own, None if coordinates else first)


def over_tcp(
    *,
    join: str | None = None,
    bind: str | None = None,
    advertise: str | None = None,
    key: Key | None = None,
) -> Endpoints:
    """The endpoints of the coordinator, or with `join` those of another process. Raises JobError.

    Each address is the flag's text: HOST:PORT, tcp://HOST:PORT, [V6]:PORT, HOST or PORT. HOST may
    be one of this machine's interfaces, and for `bind` it may be * or 0.0.0.0. The defaults are a
    free port, on loopback for the coordinator and otherwise on the interface that leads to it.
    """
    first = None if join is None else _resolve("--join", join, Tcp(_LOOPBACK, 0))
    if first and (not first.port or first.ip.is_unspecified):
        raise JobError(
            f"--join {join} needs the server's host and port, as in node1:7000. "
            "The server prints them when it starts."
        )
    _need_key("--join", first, key)
    near = _source_for(first) if first else _LOOPBACK
    bound = _resolve("--bind", bind or "", Tcp(near, 0))
    _need_key("--bind", bound, key)
    own = bound.ip
    if own.is_unspecified:
        outward = [ip for ips in _interfaces().values() for ip in ips if not ip.is_loopback]
        # A socket on :: also takes IPv4, but not the other way round.
        choices = [*outward, _LOOPBACK] if near.is_loopback else [near, *outward, _LOOPBACK]
        own = next(ip for ip in choices if ip.version <= bound.ip.version)
    told = _resolve("--advertise", advertise or "", Tcp(own, 0))
    _need_key("--advertise", told, key)
    if told.ip.is_unspecified:
        raise JobError(f"--advertise {advertise} names no host. Give an address that peers reach.")
    if bound.ip.is_loopback and not (told.ip.is_loopback and near.is_loopback):
        raise JobError(
            f"other hosts cannot reach a process that listens on {bound.ip}. "
            "Give --bind an address or interface of this machine that they can reach."
        )
    return Endpoints(bound, told, first, key, _host_name(join) if join else None)


def _host_name(text: str) -> str | None:
    """The name in an address, unless it gives an IP, an interface or this machine."""
    host = _split(text)[0]
    with suppress(ValueError):
        ip_address(host)
        return None
    return None if host.lower() in ("", "localhost") or host in _interfaces() else host


def _look_up(host: str) -> list[Ip]:
    return [ip_address(x[4][0]) for x in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


def _need_key(flag: str, address: Tcp | None, key: Key | None) -> None:
    if address and not address.ip.is_loopback and key is None:
        raise JobError(
            f"{flag}: {address.ip} is not loopback, so the job needs a key. Make one with "
            "`singa-py keygen`, copy it to every host, and give it to every process with --key."
        )


def _split(text: str) -> tuple[str, int]:
    """Split into a host and a port, which are "" and 0 if absent. Raises ValueError."""
    text = text.removeprefix("tcp://")
    with suppress(ValueError):
        return str(IPv6Address(text)), 0
    found = _HOST_AND_PORT.fullmatch(f":{text}" if text.isdigit() else text)
    port = int(found[3]) if found and found[3] not in (None, "*") else 0
    if not found or port > 65535:
        raise ValueError(text)
    return found[1] or found[2], port


def _resolve(flag: str, text: str, default: Tcp) -> Tcp:
    try:
        host, port = _split(text)
    except ValueError:
        raise JobError(
            f"{flag} {text} is not an address. Write HOST:PORT or [IPV6]:PORT, with a port up to "
            "65535."
        ) from None
    return Tcp(_ip_of(flag, host) if host else default.ip, port)


def _ip_of(flag: str, host: str) -> Ip:
    with suppress(ValueError):
        return ip_address("0.0.0.0" if host == "*" else host)
    if host.lower() == "localhost":
        return _LOOPBACK
    interfaces = _interfaces()
    if host in interfaces:
        if not interfaces[host]:
            raise JobError(f"{flag}: the interface {host} is down or has no address.")
        return interfaces[host][0]
    known = ", ".join(f"{name} ({ips[0]})" for name, ips in interfaces.items() if ips)
    cure = (
        "Give the address that the server printed."
        if flag == "--join"
        else f"Give an address or an interface of this machine: {known}."
    )
    try:
        ips = _look_up(host)
    except (OSError, ValueError):
        raise JobError(f"{flag}: cannot resolve {host}. {cure}") from None
    best = min(ips, key=lambda ip: (ip.is_loopback, ip.version))
    if best.is_loopback:
        raise JobError(
            f"{flag}: {host} resolves to {best} here, which other hosts cannot reach. {cure}"
        )
    return best


def _interfaces() -> dict[str, list[Ip]]:
    """Each interface's addresses that peers could use, IPv4 first."""
    import psutil

    down = {name for name, state in psutil.net_if_stats().items() if not state.isup}
    interfaces: dict[str, list[Ip]] = {}
    for name, entries in psutil.net_if_addrs().items():
        ips = [
            ip_address(entry.address)
            for family in (socket.AF_INET, socket.AF_INET6)
            for entry in entries
            if entry.family == family and name not in down
        ]
        interfaces[name] = [ip for ip in ips if ip.version == 4 or not ip.is_link_local]
    return interfaces


def _source_for(address: Tcp) -> Ip:
    """The local IP that leads to `address`. Connecting a UDP socket sends nothing."""
    family = socket.AF_INET if address.ip.version == 4 else socket.AF_INET6
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address.ip), address.port))
            return ip_address(probe.getsockname()[0])
    except OSError as error:
        raise JobError(
            f"--join: this machine has no route to {address.ip} ({error.strerror}). "
            "Give an address of the server on a network that the two share."
        ) from None
