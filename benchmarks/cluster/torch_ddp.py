"""One host's rank of PyTorch DDP on gloo, for a job with Adam on a cosine schedule.

Its log has the form of singa-py's, with a line for each evaluation.
"""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec
import numpy as np
import torch
from torch import Tensor, distributed, nn

from benchmarks.harness.hosts import INTERFACE
from benchmarks.peers.torch_layers import torch_model
from singa_py.job import Training, load_job, prepare


def _examples(training: Training, split: str) -> tuple[Tensor, Tensor]:
    data = training.data[split]
    assert data.scaling is not None
    x = (np.asarray(data.columns["x"]) - data.scaling.shift) / data.scaling.scale
    return torch.from_numpy(x).float(), torch.tensor(np.asarray(data.columns["y"])).long().flatten()


def _batches(examples: int, batch: int) -> Iterator[Tensor]:
    while True:
        yield from torch.randperm(examples).split(batch)  # type: ignore[no-untyped-call]


@click.command()
@click.argument("job_file", type=Path)
@click.option("--set", "overrides", multiple=True)
@click.option("--out", type=Path, required=True)
@click.option("--rank", type=int, required=True)
@click.option("--ranks", type=int, required=True)
def main(job_file: Path, overrides: list[str], out: Path, rank: int, ranks: int) -> None:
    job = load_job(job_file, overrides)
    training = prepare(job)
    (x, y), (test_x, test_y) = _examples(training, "train"), _examples(training, "test")
    torch.set_flush_denormal(True)
    torch.set_num_threads(1)
    torch.manual_seed(job.seed)  # every rank draws the same batches, and takes its share
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    out.mkdir(exist_ok=True)
    distributed.init_process_group("gloo", f"file://{out}/rendezvous", rank=rank, world_size=ranks)
    layers = torch_model(msgspec.toml.decode(job_file.read_bytes())["model"]["layers"], x.shape[1:])
    model = nn.parallel.DistributedDataParallel(layers, gradient_as_bucket_view=True)
    adam = torch.optim.Adam(model.parameters(), job.updater.lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, training.steps)
    since, batches = time.monotonic(), _batches(len(y), job.train.batch)
    for step in range(1, training.steps + 1):
        own = next(batches)[rank::ranks]
        loss = nn.functional.cross_entropy(model(x[own]), y[own])
        loss.backward()  # type: ignore[no-untyped-call]
        adam.step()
        adam.zero_grad()
        schedule.step()
        if step % (job.train.eval_every or training.steps) and step < training.steps:
            continue
        with torch.no_grad():
            right = (layers(test_x[rank::ranks]).argmax(1) == test_y[rank::ranks]).sum()
        distributed.all_reduce(right)
        if rank == 0:
            now = time.monotonic()
            line = {"step": step, "test": {"accuracy": int(right) / len(test_y)}}
            with (out / "metrics.jsonl").open("a") as file:
                print(json.dumps(line | {"seconds": {"wall": now - since}}), file=file)
            since = now
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
