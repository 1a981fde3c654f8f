"""The model of configs/tree_lstm.py, written node by node in PyTorch, and its training loop."""

import random
import tomllib
from collections.abc import Sequence
from pathlib import Path

import click
import torch
from torch import Tensor, nn

from benchmarks.peers.peer import Log
from singa_py.configs.tree_lstm import CLASSES, Tree, load


class TreeLstm(nn.Module):
    """One product and one sigmoid a node, sparse word gradients, and no tensor made from a list."""

    def __init__(self, words: int, size: int, dropout: float) -> None:
        super().__init__()
        self.size, self.dropout = size, dropout
        self.words = nn.Embedding(words, size, sparse=True)
        self.leaf, self.branch = nn.Linear(size, 2 * size), nn.Linear(2 * size, 5 * size)
        self.classify = nn.Linear(size, CLASSES)
        nn.init.uniform_(self.words.weight, -0.05, 0.05)
        self._numbers = torch.arange(max(words, CLASSES)).split(1)  # type: ignore[no-untyped-call]

    def forward(self, trees: Sequence[Tree]) -> Tensor:
        """The losses of all nodes, summed, over the number of trees."""
        size, numbers, losses = self.size, self._numbers, []
        words, leaf, branch, classify = self.words, self.leaf, self.branch, self.classify

        def encode(tree: Tree) -> tuple[Tensor, Tensor]:
            if len(tree) == 2:
                word = nn.functional.dropout(words(numbers[tree[1]]), self.dropout)
                memory, output = leaf(word).chunk(2, 1)
                output = output.sigmoid()
            else:
                (left, left_memory), (right, right_memory) = encode(tree[1]), encode(tree[2])
                sums = branch(torch.cat([left, right], 1))
                update, gates = sums.split_with_sizes([size, 4 * size], 1)
                output, input_, keep_left, keep_right = gates.sigmoid().chunk(4, 1)
                memory = input_ * update.tanh() + keep_left * left_memory
                memory = memory + keep_right * right_memory
            state = output * memory.tanh()
            losses.append(nn.functional.cross_entropy(classify(state), numbers[tree[0]]))
            return state, memory

        for tree in trees:
            encode(tree)
        return torch.stack(losses).sum() / len(trees)


@click.command()
@click.argument("job_file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.argument("root", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), required=True)
@click.option("--log-every", type=click.IntRange(1), required=True)
@click.option("--threads", type=click.IntRange(1), default=1)
def main(job_file: Path, root: Path, out: Path, log_every: int, threads: int) -> None:
    """Train the Tree-LSTM of JOB_FILE on random batches of the trees in ROOT, until ended."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)
    job, data = tomllib.loads(job_file.read_text()), load(root)
    trees, batch = data["train"]["tree"], job["train"]["batch"]
    model = TreeLstm(data["facts"]["words"], **job["model"]["options"])
    optimizer = torch.optim.Adagrad(model.parameters(), job["updater"]["lr"])
    log = Log(out, log_every, sum(x.numel() for x in model.parameters()))
    while True:
        loss = model(random.sample(trees, batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log.count_step(loss.item())


if __name__ == "__main__":
    main()
