"""The commands that train a workload. Each takes `--out FOLDER`, and logs to a metrics.jsonl."""

import os
import sys
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from benchmarks.harness.command import SINGA_PY
from benchmarks.harness.running import Run
from benchmarks.speed.workloads import Workload

LOCAL, MPI, ZEROMQ, JAX = "singa-py local", "singa-py MPI", "singa-py ZeroMQ", "JAX"
PYTORCH, DDP = "PyTorch", "PyTorch DDP"  # prefixes of their variants' names

ENDLESS = 10**9
_TIMEOUT_SECONDS = 1800  # torch.compile can take minutes with an empty cache
# Stops glibc from handing a peer's activations back to the system, and faulting them in again,
# on every step.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
# These only shorten the start of torch.compile: no pool of compilers, and no trial programs.
_QUICK_COMPILER = {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_VEC_ISA_OK": "1"}
PEER_SETTINGS = KEEP_FREED_MEMORY | _QUICK_COMPILER


class PeerJob(Protocol):
    """What a peer needs: the job, its encoded examples, and the steps between logged lines."""

    @property
    def job_file(self) -> Path: ...
    @property
    def peer_data(self) -> Path: ...
    @property
    def window(self) -> int: ...


@dataclass(frozen=True)
class Trainer:
    name: str
    command: list[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    other_ranks: Sequence[list[str]] = ()
    """Commands that train together with the first."""
    setups: int = 1
    """How many set-ups it takes in turn, a window of each."""

    @contextmanager
    def running(self) -> Iterator[Run]:
        with Run(
            lambda out: [[*words, f"--out={out}"] for words in (self.command, *self.other_ranks)],
            self.environment,
            poll_seconds=0.01,
            timeout=_TIMEOUT_SECONDS,
        ) as run:
            try:
                yield run
            finally:
                run.commands[0].stop()


def singa_command(
    job_file: Path, overrides: Sequence[str], log_every: int, steps: int = ENDLESS
) -> list[str]:
    """A pause must neither look like a frozen process nor make a checkpoint fall due."""
    settings = [f"train.steps={steps}", f"train.log_every={log_every}", *overrides]
    settings.append(f"train.checkpoint_every={ENDLESS}")
    settings += ["cluster.timeout=86400", "cluster.freeze_timeout=43200"]
    return [*SINGA_PY, "train", str(job_file), *(f"--set={setting}" for setting in settings)]


def peer_command(peer: str, workload: PeerJob) -> list[str]:
    files = str(workload.job_file), str(workload.peer_data)
    return [
        sys.executable,
        "-m",
        f"benchmarks.peers.{peer}",
        *files,
        f"--log-every={workload.window}",
    ]


def torch_variants(workload: PeerJob, kind: str, flag: str) -> list[Trainer]:
    layers = tomllib.loads(workload.job_file.read_text())["model"]["layers"]
    convolves = any(layer["type"] == "conv2d" for layer in layers)
    variants = [[], ["channels-last"]] if convolves else [[]]
    variants += [[*variant, "compiled"] for variant in variants]
    if any(layer.get("bidirectional") for layer in layers):
        variants = [["packed"], ["padded"]]  # the compiler would leave nearly all of it alone
    return [torch_trainer(workload, kind, flag, variant) for variant in variants]


def torch_trainer(workload: PeerJob, kind: str, flag: str, variant: Sequence[str]) -> Trainer:
    return Trainer(
        " ".join([kind, *variant]),
        [*peer_command("torch_peer", workload), flag, *(f"--{word}" for word in variant)],
        PEER_SETTINGS,
    )


def all_trainers(workload: Workload, cores: int) -> list[Trainer]:
    train = singa_command(workload.job_file, workload.overrides, workload.window)
    # The mpich wheel puts mpirun beside Python, which need not be on the path.
    path = {"PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])}
    return [
        Trainer(LOCAL, train),
        *torch_variants(workload, f"{PYTORCH} threads", f"--threads={cores}"),
        Trainer(JAX, peer_command("jax_peer", workload), KEEP_FREED_MEMORY),
        Trainer(MPI, ["mpirun", "-n", str(cores), *train], path),
        *torch_variants(workload, DDP, f"--processes={cores}"),
        Trainer(ZEROMQ, [*train, f"--workers={cores}"]),
    ]
