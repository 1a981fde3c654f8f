"""Train a job's model in PyTorch, as fast as it will go, and log the time as singa-py does.

The peer shares no code with singa-py. Its small liberties all favour PyTorch: it keeps the
learning rate fixed, drops an epoch's short last batch and flushes subnormals to zero.
"""

import gzip
import itertools
import json
import os
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import click
import numpy as np
import torch
import torch.distributed
from torch import nn
from torch.multiprocessing.spawn import start_processes

UPDATERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
}


def torch_model(layers: Sequence[dict[str, Any]], example_shape: Sequence[int]) -> nn.Sequential:
    """The module for a job's list of layers; a convolution takes examples shaped (C, H, W)."""
    model = nn.Sequential()
    probe = torch.zeros(1, *example_shape)
    for position, layer in enumerate(layers):
        module = _module(layer, probe.shape[1:])
        module.requires_grad_(not layer.get("frozen", False))
        model.add_module(layer.get("name", str(position)), module)
        probe = module(probe)
    return model


def _module(layer: dict[str, Any], shape: Sequence[int]) -> nn.Module:
    options = {key: layer[key] for key in ("bias", "stride", "padding", "p") if key in layer}
    match layer["type"]:
        case "linear":
            return nn.Linear(shape[-1], layer["units"], **options)
        case "conv2d":
            return nn.Conv2d(shape[0], layer["filters"], layer["kernel"], **options)
        case "max_pool2d":
            return nn.MaxPool2d(layer["kernel"], **options)
        case "dropout":
            return nn.Dropout(**options)
        case "relu":
            return nn.ReLU()
        case "tanh":
            return nn.Tanh()
        case "sigmoid":
            return nn.Sigmoid()
        case "flatten":
            return nn.Flatten()
    raise ValueError(f"the PyTorch peer has no layer {layer['type']!r}")


def read_images(job_file: Path, data: dict[str, Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The standardised training images, shaped (N, 1, H, W), and their labels."""
    root = job_file.parent / data.get("root", ".")
    images = _read_idx(root / data["train"]["x"]).unsqueeze(1).float()
    labels = _read_idx(root / data["train"]["y"]).long()
    return images.sub_(images.mean()).div_(images.std()), labels


def _read_idx(path: Path) -> torch.Tensor:
    content = gzip.decompress(path.read_bytes())
    shape = np.frombuffer(content, ">u4", count=content[3], offset=4)
    return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + shape.nbytes).reshape(shape))


def shuffled_shares(count: int, batch: int, rank: int, processes: int) -> Iterator[torch.Tensor]:
    """For each step, the indices of this rank's share of the one global batch."""
    for epoch in itertools.count():
        order = torch.randperm(count, generator=torch.Generator().manual_seed(epoch))
        for indices in torch.split(order, batch)[: max(count // batch, 1)]:
            yield indices.tensor_split(processes)[rank]


@dataclass(frozen=True)
class Settings:
    job_file: Path
    out: Path
    steps: int
    log_every: int
    threads: int
    processes: int
    channels_last: bool
    compiled: bool


def build(job: dict[str, Any], example_shape: Sequence[int], settings: Settings) -> nn.Module:
    layers = torch_model(job["model"]["layers"], example_shape)
    for before, module in itertools.pairwise(layers):
        if isinstance(module, nn.ReLU):
            module.inplace = isinstance(before, nn.Linear | nn.Conv2d)
    if settings.channels_last:
        layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    model: nn.Module = layers
    if settings.compiled:
        # Not `model.compile()`, which silently leaves a plain Sequential as it is.
        model = cast(nn.Module, torch.compile(model, dynamic=False, fullgraph=True))
    if settings.processes > 1:
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, static_graph=True
        )
    return model


def train(rank: int, job: dict[str, Any], settings: Settings) -> None:
    torch.set_flush_denormal(True)  # before the pool starts, so that its threads inherit it
    torch.set_num_threads(settings.threads)
    torch.manual_seed(rank)
    images, labels = read_images(settings.job_file, job["data"])
    model = build(job, images.shape[1:], settings)
    updater = {key: value for key, value in job["updater"].items() if key != "schedule"}
    optimizer = UPDATERS[updater.pop("type")](model.parameters(), fused=True, **updater)
    shares = shuffled_shares(len(labels), job["train"]["batch"], rank, settings.processes)

    lines = []
    last = time.perf_counter()
    for step, indices in enumerate(itertools.islice(shares, settings.steps), start=1):
        # With one channel, these images are in both memory layouts at once.
        loss = nn.functional.cross_entropy(model(images.index_select(0, indices)), labels[indices])
        loss.backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        if step % settings.log_every == 0:
            now = time.perf_counter()
            lines.append({"step": step, "loss": loss.item(), "seconds": {"wall": now - last}})
            last = now
    if rank == 0:
        text = "".join(json.dumps(line) + "\n" for line in lines)
        (settings.out / "metrics.jsonl").write_text(text)


def train_in_group(rank: int, job: dict[str, Any], settings: Settings) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The ranks meet in a file, because a TCP store would listen on every interface.
    rendezvous = f"file://{settings.out.resolve()}/rendezvous"
    torch.distributed.init_process_group(
        "gloo", rendezvous, rank=rank, world_size=settings.processes
    )
    train(rank, job, settings)
    torch.distributed.destroy_process_group()


@click.command()
@click.argument("job_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--steps", type=click.IntRange(1), required=True)
@click.option("--log-every", type=click.IntRange(1), required=True)
@click.option("--threads", type=click.IntRange(1), default=1, help="Threads in each process.")
@click.option("--processes", type=click.IntRange(1), default=1, help="More than one uses DDP.")
@click.option("--channels-last", is_flag=True)
@click.option("--compiled", is_flag=True, help="Use torch.compile.")
def main(**options: Any) -> None:
    """Train JOB_FILE, which classifies grey images from gzipped IDX files, in PyTorch."""
    settings = Settings(**options)
    job = tomllib.loads(settings.job_file.read_text())
    if job["model"]["loss"] != "cross_entropy":
        raise click.UsageError("The PyTorch peer has only the loss cross_entropy.")
    settings.out.mkdir(parents=True, exist_ok=True)
    if settings.processes == 1:
        train(0, job, settings)
    else:
        # Forking is safe while PyTorch has started no threads, and spares it a second import.
        start_processes(  # type: ignore[no-untyped-call]
            train_in_group, (job, settings), settings.processes, start_method="fork"
        )


if __name__ == "__main__":
    main()
