"""Nothing here opens a connection: interfaces, names and routes are made up."""

import socket
from ipaddress import ip_address

import pytest

from singa_py.comm import addresses
from singa_py.comm.addresses import in_folder, over_tcp
from singa_py.comm.keys import Key
from singa_py.errors import JobError

KEY = Key(bytes(32))
INTERFACES = {"lo": ["127.0.0.1"], "eth0": ["10.77.0.1"], "ib0": ["10.77.1.1"], "off0": []}
NAMES = {"node1": ["fd00::2", "10.77.1.2"], "myself": ["127.0.1.1"]}


@pytest.fixture(autouse=True)
def network(monkeypatch):
    def look_up(host, *_, **__):
        if host not in NAMES:
            raise socket.gaierror
        return [(0, 0, 0, "", (ip, 0)) for ip in NAMES[host]]

    def source_for(address):
        return address.ip if address.ip.is_loopback else ip_address("10.77.1.1")

    interfaces = {name: list(map(ip_address, ips)) for name, ips in INTERFACES.items()}
    monkeypatch.setattr(addresses, "_interfaces", lambda: interfaces)
    monkeypatch.setattr(addresses, "_source_for", source_for)
    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("flags", "bound", "advertised"),
    [
        ({}, "127.0.0.1:0", "127.0.0.1:0"),
        ({"bind": "7000"}, "127.0.0.1:7000", "127.0.0.1:0"),
        ({"bind": "tcp://localhost:7000"}, "127.0.0.1:7000", "127.0.0.1:0"),
        ({"bind": "[::1]:7000"}, "[::1]:7000", "[::1]:0"),
        ({"bind": "::1"}, "[::1]:0", "[::1]:0"),
        ({"bind": "ib0:7000"}, "10.77.1.1:7000", "10.77.1.1:0"),
        ({"bind": "*:7000"}, "0.0.0.0:7000", "10.77.0.1:0"),
        ({"bind": "[::]:*"}, "[::]:0", "10.77.0.1:0"),
        ({"bind": "0.0.0.0", "advertise": "node1:80"}, "0.0.0.0:0", "10.77.1.2:80"),
        ({"join": "node1:7000"}, "10.77.1.1:0", "10.77.1.1:0"),
        ({"join": "node1:7000", "bind": "7001"}, "10.77.1.1:7001", "10.77.1.1:0"),
        ({"join": "node1:7000", "bind": "*"}, "0.0.0.0:0", "10.77.1.1:0"),
        ({"join": "7000"}, "127.0.0.1:0", "127.0.0.1:0"),
    ],
)
def test_addresses_as_people_type_them(flags, bound, advertised):
    endpoints = over_tcp(**flags, key=KEY)
    assert str(endpoints.bind) == f"tcp://{bound}"
    assert str(endpoints.advertise) == f"tcp://{advertised}"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"bind": "eth0:70000"}, "--bind eth0:70000 is not an address"),
        ({"join": "http://node1:80"}, "is not an address"),
        ({"join": "node1"}, "needs the server's host and port"),
        ({"join": "0.0.0.0:7000"}, "needs the server's host and port"),
        ({"join": "absent:7000"}, "--join: cannot resolve absent"),
        ({"bind": "eth9"}, r"cannot resolve eth9.*eth0 \(10.77.0.1\), ib0"),
        ({"bind": "off0"}, "off0 is down"),
        ({"bind": "myself:7000"}, "--bind: myself resolves to 127.0.1.1 here.*eth0"),
        ({"bind": "*", "advertise": "*"}, "--advertise . names no host"),
        ({"advertise": "eth0"}, "listens on 127.0.0.1. Give --bind"),
        ({"join": "node1:7000", "bind": "lo"}, "listens on 127.0.0.1. Give --bind"),
    ],
)
def test_a_bad_address_names_the_flag_to_change(flags, message):
    with pytest.raises(JobError, match=message):
        over_tcp(**flags, key=KEY)


@pytest.mark.parametrize(
    ("flag", "text"), [("bind", "*"), ("bind", "eth0"), ("join", "node1:1"), ("advertise", "ib0")]
)
def test_anything_off_loopback_needs_the_key(flag, text):
    with pytest.raises(JobError, match=f"--{flag}: .* needs a key"):
        over_tcp(**{flag: text})


def test_a_name_cannot_lead_out_of_the_folder_or_off_loopback_without_the_key(tmp_path):
    private = in_folder(tmp_path, coordinates=True)
    assert private.reachable(f"ipc://{tmp_path}/0a1b").path == tmp_path / "0a1b"
    for text in (f"ipc://{tmp_path}/..", f"ipc://{tmp_path}/../0a1b", "tcp://127.0.0.1:1"):
        assert private.reachable(text) is None
    assert over_tcp(key=KEY).reachable("tcp://10.77.0.2:1")
    for text in ("tcp://10.77.0.2:1", "tcp://node1:1", f"ipc://{tmp_path}/0a1b"):
        assert over_tcp().reachable(text) is None
