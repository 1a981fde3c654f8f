"""A cluster on one Linux machine: hosts made of network namespaces on a bridge. Needs root.

    with make_hosts(4, megabits=100) as hosts:
        subprocess.run([*hosts[1].prefix, "singa-py", "worker", "--join", f"{hosts[0].ip}:7000"])
        subprocess.run([*hosts[0].prefix, "mpiexec", "-f", hosts.host_file, "-n", "4", "hostname"])

The hosts have their own names and reach each other by them, and nothing else. They share files,
cores and process ids with the machine. On a host, the mpiexec of MPICH or Open MPI starts ranks on
the others with no further flag, and those talk over TCP.
"""

import os
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

INTERFACE = "eth0"
_MOST_HOSTS = 250

# Runs a command on a host, with the same process id and folder. UCX finds interfaces in /sys, and
# without UCX_TLS it would see one machine and use shared memory.
_ENTER = """#!/bin/sh
here=$(dirname "$0")
export HYDRA_LAUNCHER=rsh HYDRA_LAUNCHER_EXEC="$here/rsh" UCX_TLS=tcp,self FI_PROVIDER=tcp
export OMPI_MCA_plm_rsh_agent="$here/rsh" OMPI_MCA_pml=ob1
exec nsenter --net={namespaces}/net --uts={namespaces}/uts unshare --mount sh -c \\
    'mount -t sysfs sysfs /sys && mount --bind "$0" /etc/hosts && exec "$@"' "$here/names" "$@"
"""
_RSH = """#!/bin/sh
host=$1
shift
exec "$(dirname "$0")/$host" sh -c "$*"
"""


class HostsUnavailable(Exception):
    """This machine or user cannot make namespaces. The message says why."""


@dataclass(frozen=True)
class Host:
    name: str
    ip: str
    prefix: tuple[str, ...]
    """Put before a command to run it on this host."""
    _holder: int

    def sent_bytes(self) -> int:
        """All that has left this host so far, with the headers of packets."""
        table = Path(f"/proc/{self._holder}/net/dev").read_text()
        return int(table.partition(f"{INTERFACE}:")[2].split()[8])


class Hosts(list[Host]):
    def __init__(self, switch: int, host_file: Path) -> None:
        self._switch = switch
        self.host_file = str(host_file)
        """One name a line, for MPICH's -f or Open MPI's --hostfile."""

    def shape(self, megabits: float) -> None:
        """Hold each host's link to this many Mbit/s in each direction."""
        # Below 64 KB the kernel would cut up every packet, and spend the cores on that.
        burst = max(80_000, round(megabits * 250))
        bucket = f"root tbf rate {round(megabits * 1000)}kbit burst {burst} latency 50ms"
        _run("tc", self._switch, [f"qdisc replace dev {host.name} {bucket}" for host in self])
        for host in self:
            _run("tc", host._holder, [f"qdisc replace dev {INTERFACE} {bucket}"])


@contextmanager
def make_hosts(count: int, megabits: float | None = None) -> Iterator[Hosts]:
    """Raises HostsUnavailable. Whatever still runs on a host at the end is killed."""
    if not 1 <= count <= _MOST_HOSTS:
        raise ValueError(f"the bridge takes 1 to {_MOST_HOSTS} hosts, not {count}")
    for tool in ("ip", "tc", "unshare", "nsenter"):
        if not shutil.which(tool):
            raise HostsUnavailable(f"hosts need `{tool}`, from Linux's iproute2 or util-linux")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hosts-")))
        switch = stack.enter_context(_namespaces("switch"))
        _run("ip", switch, ["link add name bridge0 up type bridge"])
        hosts = Hosts(switch, folder / "host-file")
        for number in range(count):
            name, ip = f"host{number}", f"10.77.0.{number + 1}"
            holder = stack.enter_context(_namespaces(name))
            cable = f"type veth peer name {INTERFACE} netns {holder}"
            _run("ip", switch, [f"link add name {name} up master bridge0 {cable}"])
            address = f"address add {ip}/24 dev {INTERFACE}"
            _run("ip", holder, [address, f"link set {INTERFACE} up", "link set lo up"])
            _write_script(folder / name, _ENTER.format(namespaces=f"/proc/{holder}/ns"))
            hosts.append(Host(name, ip, (str(folder / name),), holder))
        _write_script(folder / "rsh", _RSH)
        names = "".join(f"{host.ip} {host.name}\n" for host in hosts)
        (folder / "names").write_text(f"127.0.0.1 localhost\n{names}")
        Path(hosts.host_file).write_text("".join(f"{host.name}\n" for host in hosts))
        if megabits is not None:
            hosts.shape(megabits)
        yield hosts


@contextmanager
def _namespaces(hostname: str) -> Iterator[int]:
    """The id of a process that holds new namespaces.

    The namespaces are unnamed, so they cannot clash. The process exits when its parent does.
    """
    script = f"echo {shlex.quote(hostname)} > /proc/sys/kernel/hostname && echo && read line"
    with subprocess.Popen(
        ["unshare", "--net", "--uts", "sh", "-c", script],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as holder:
        assert holder.stdout is not None
        if (complaint := holder.stdout.readline()) != "\n":
            raise HostsUnavailable(f"hosts need root and network namespaces: {complaint.strip()}")
        network = os.readlink(f"/proc/{holder.pid}/ns/net")
        try:
            yield holder.pid
        finally:
            # Only what was started on this host is in its namespace, which the holder keeps ours.
            for process in Path("/proc").glob("[0-9]*"):
                pid = int(process.name)
                with suppress(OSError):
                    if pid != holder.pid and os.readlink(process / "ns/net") == network:
                        os.kill(pid, signal.SIGKILL)


def _run(tool: str, holder: int, lines: list[str]) -> None:
    command = ["nsenter", f"--net=/proc/{holder}/ns/net", tool, "-batch", "-"]
    subprocess.run(command, input="\n".join(lines) + "\n", text=True, check=True)


def _write_script(path: Path, text: str) -> None:
    path.write_text(text)
    path.chmod(0o700)
