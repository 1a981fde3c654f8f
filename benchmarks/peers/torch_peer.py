"""Train a job's classifier in PyTorch, as fast as it will go."""

import itertools
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed
from torch import Tensor, nn
from torch.multiprocessing.spawn import start_processes

from benchmarks.peers.peer import Examples, Log, parser
from benchmarks.peers.torch_layers import Add, torch_model
from benchmarks.peers.torch_modules import ModuleObjective
from benchmarks.peers.torch_sentences import SentenceObjective

UPDATERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
}


class Objective(nn.Module):
    """From a batch as it is stored to its loss, so that the compiler may fuse all of it."""

    def __init__(self, examples: Examples, options: Namespace) -> None:
        super().__init__()
        first, *rest = options.job["model"]["layers"]
        if first["type"] == "embedding":
            first = first | {"rows": examples.rows_of(first)}
        layers = torch_model([first, *rest], examples.x.shape[1:])
        for before, module in itertools.pairwise(layers):
            if isinstance(module, nn.ReLU | nn.ReLU6):
                module.inplace = isinstance(before, nn.Linear | nn.Conv2d | nn.BatchNorm2d | Add)
        if options.channels_last:
            layers.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # The compiler has no sparse gradients, so a sparse table stays outside it.
        self.table = layers.pop(0) if first.get("sparse") else None
        self.layers, self._scaling = layers, examples.scaling
        self._loss: Callable[[Tensor, Tensor], Tensor] = self._dense_loss
        if options.compiled:
            # It leaves an LSTM to oneDNN's kernel, and compiles what lies on either side.
            is_whole = all(layer["type"] != "lstm" for layer in rest)
            self._loss = torch.compile(self._dense_loss, dynamic=False, fullgraph=is_whole)

    def _dense_loss(self, x: Tensor, y: Tensor) -> Tensor:
        if self._scaling:
            # With one channel, these pictures are in both memory layouts at once.
            x = x.float().sub_(self._scaling[0]).mul_(1 / self._scaling[1])
        return nn.functional.cross_entropy(self.layers(x).flatten(0, -2), y.flatten())

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self._loss(x if self.table is None else self.table(x), y)


AnyObjective = Objective | SentenceObjective | ModuleObjective


def _objective(examples: Examples, options: Namespace) -> AnyObjective:
    if "torch" in options.job["model"]:
        return ModuleObjective(examples, options)
    if options.packed or options.padded:
        return SentenceObjective(options.job["model"]["layers"], options.packed)
    return Objective(examples, options)


def _updaters(objective: AnyObjective, job: dict[str, Any]) -> list[torch.optim.Optimizer]:
    settings = {k: v for k, v in job["updater"].items() if k not in ("schedule", "clip_norm")}
    make = UPDATERS[settings.pop("type")]
    dense = make(objective.layers.parameters(), fused=True, **settings)
    if objective.table is None:
        return [dense]
    return [dense, make(objective.table.parameters(), **settings)]


def train(rank: int, options: Namespace) -> None:
    torch.set_flush_denormal(True)  # before the pool starts, so that its threads inherit it
    torch.set_num_threads(options.threads)
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    torch.manual_seed(rank)
    if options.deterministic:
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        torch.backends.cudnn.allow_tf32 = False  # products have it off already
    examples = Examples(options.examples, options.job)
    model: nn.Module
    model = objective = _objective(examples, options).to(options.device)
    if options.device != "cpu":
        examples.convert(lambda array: torch.tensor(array, device=options.device))
    if options.processes > 1:
        model = nn.parallel.DistributedDataParallel(
            objective, gradient_as_bucket_view=True, static_graph=objective.table is None
        )
    updaters, parameters = _updaters(objective, options.job), list(objective.parameters())
    clip_norm = options.job["updater"].get("clip_norm")
    log = Log(options.out, options.log_every, sum(x.numel() for x in parameters))
    for x, y in examples.batches(rank, options.processes):
        loss = model(torch.as_tensor(x), torch.as_tensor(y))
        loss.backward()
        if clip_norm:
            nn.utils.clip_grad_norm_(parameters, clip_norm, foreach=True)
        for updater in updaters:
            updater.step()
        for parameter in parameters:
            parameter.grad = None
        if rank == 0:
            log.count_step(loss.item() if options.device == "cpu" else loss.detach())


def train_in_group(rank: int, options: Namespace) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # The ranks meet in a file, because a TCP store would listen on every interface.
    rendezvous = f"file://{options.out.resolve()}/rendezvous"
    torch.distributed.init_process_group(
        "gloo", rendezvous, rank=rank, world_size=options.processes
    )
    train(rank, options)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--threads", type=int, default=1, help="in each process")
    arguments.add_argument("--processes", type=int, default=1, help="more than one uses DDP")
    arguments.add_argument("--channels-last", action="store_true")
    arguments.add_argument("--compiled", action="store_true", help="use torch.compile")
    arguments.add_argument("--packed", action="store_true", help="sentences, as a PackedSequence")
    arguments.add_argument("--padded", action="store_true", help="sentences, with their padding")
    arguments.add_argument("--device", default="cpu", help="such as cuda:0, which holds the data")
    arguments.add_argument("--deterministic", action="store_true", help="and without TF32")
    options = arguments.parse_args()
    if options.processes == 1:
        train(0, options)
        return
    options.out.mkdir(parents=True, exist_ok=True)
    # Forking is safe while PyTorch has started no threads, and spares it a second import.
    start_processes(  # type: ignore[no-untyped-call]
        train_in_group, (options,), options.processes, start_method="fork"
    )


if __name__ == "__main__":
    main()
