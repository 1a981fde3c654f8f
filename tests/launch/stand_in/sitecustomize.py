"""Replaces jobs and training with a script, in every Python that has this folder on its path.

STAND_IN is JSON: for each rank, the statement it runs once all have met, if any.
"""

import json
import os
import signal
import socket
import sys
import time
import types

import msgspec

from singa_py.errors import JobError, RunError


class Header(msgspec.Struct, tag=True):
    pid: int


def load_job(path, overrides):
    path.read_bytes()
    keys = {key: json.loads(value) for key, value in (item.split("=") for item in overrides)}
    defaults = {"workers": None, "servers": 0, "threads": None, "timeout": 60}
    cluster = {key: keys.get(f"cluster.{key}", default) for key, default in defaults.items()}
    return types.SimpleNamespace(cluster=types.SimpleNamespace(**cluster), keys=keys)


def prepare(job):
    if "data.train" in job.keys:
        raise JobError(f"{job.keys['data.train']} is missing")


def run_process(training, out, channel, threads):
    from singa_py.comm import Message

    signals = []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda received, _: signals.append(received))
    rank, size = (channel.rank, channel.size) if channel else (0, 1)
    if rank == 0:
        pids = {0: os.getpid()}
        for _ in range(1, size):
            sender, message = channel.receive(60)
            pids[sender] = message.header.pid
        out.mkdir(parents=True, exist_ok=True)
        listed = [{"host": socket.gethostname(), "pid": pids[rank]} for rank in range(size)]
        for name in ("processes.json", "processes-seen.json"):
            (out / name).write_text(json.dumps(listed))
        print(f"{type(channel).__name__} of {size}, {threads} thread(s)", flush=True)
        for other in range(1, size):
            channel.send(other, Message(Header(os.getpid())))
    else:
        channel.send(0, Message(Header(os.getpid())))
        channel.receive(60)

    def wait():
        while not signals:
            time.sleep(0.01)

    names = {"os": os, "sys": sys, "wait": wait, "JobError": JobError, "RunError": RunError}
    exec(json.loads(os.environ["STAND_IN"]).get(str(rank), ""), names)
    return 75 if signals else 0


for name, attributes in {
    "singa_py.job": [load_job, prepare],
    "singa_py.launch.process": [run_process],
    "singa_py.server.protocol": [Header],
}.items():
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update({attribute.__name__: attribute for attribute in attributes})
