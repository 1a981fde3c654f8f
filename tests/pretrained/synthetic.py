"""Tiny checkpoints that need neither PyTorch nor a download, and jobs for them."""

import json

import numpy as np

from singa_py.data.feed import Dataset, Feed
from singa_py.data.ragged import RaggedRows, time_axes
from singa_py.halves import BFLOAT16
from singa_py.hub import Repository
from singa_py.nn.losses import CrossEntropy
from singa_py.nn.model import Model
from singa_py.pretrained.adaptation import Adaptation
from singa_py.pretrained.tasks import Network
from singa_py.random import Stream
from singa_py.run import tensors

_SIZES = {"vocab_size": 64, "hidden_size": 12, "intermediate_size": 19, "num_hidden_layers": 2}
BERT = _SIZES | {"model_type": "bert", "num_attention_heads": 2, "max_position_embeddings": 24}
LLAMA = _SIZES | {"model_type": "llama", "num_attention_heads": 3, "num_key_value_heads": 1}
LLAMA |= {"tie_word_embeddings": True, "rope_scaling": {"rope_type": "llama3", "factor": 8}}
JOBS = {
    "pretrained-bert": {
        "model": {"pretrained": "base", "task": "classify", "freeze": ["word_embeddings"]},
        "updater": {"type": "adamw", "lr": 0.01, "clip_norm": 1.0},
    },
    "pretrained-llama": {
        "model": {"pretrained": "base", "task": "generate", "lora": {"rank": 3, "dropout": 0.1}},
        "updater": {"type": "adamw", "lr": 0.01},
    },
}
PROMPTS = "pretrained-prompts"
"""The Llama without dropout, on examples that share prefixes."""


def write_tensors(path, stored):
    path.write_bytes(b"".join(tensors.encode(stored, keep_halves=True)))


def write_checkpoint(folder, config):
    """A BERT with no head, or a Llama in bfloat16. Returns its tensors."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    task = "classify" if config["model_type"] == "bert" else "generate"
    ids = RaggedRows.of(np.zeros(4, np.int64), np.array([2, 2]))
    columns = {"x": ids, "y": ids if task == "generate" else np.zeros(2, np.int64)}
    dataset = Dataset(columns, None, {"x": (0,), "y": (0,)}, time_axes=time_axes([columns]))
    nothing = {"name": "", "digests": {}, "quantity": None, "kept_rows": None, "spare": {}}
    adaptation = Adaptation(labels=["a", "b"], fresh=[], is_tied=True, **nothing)
    network = Network(Repository(str(folder), ""), adaptation, task, CrossEntropy(), columns)
    stored = {}
    for name, tensor in Model(network, True, 0, {}, Feed(dataset, [0, 1], 1)).declarations.items():
        values = Stream(0).split(name).normal(tensor.shape, float("orm.weight" in name), 0.3)
        if task == "generate":
            stored[name] = (values.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
        elif not name.startswith("classifier"):
            stored[name] = values
    write_tensors(folder / "model.safetensors", stored)
    return stored


def _write_splits(folder, example):
    """Returns the [data] table."""
    for split, count in {"train": 50, "test": 11}.items():
        lines = [json.dumps(example(n)) + "\n" for n in range(count)]
        (folder / f"{split}.jsonl").write_text("".join(lines))
    return {"train": "train.jsonl", "test": "test.jsonl", "format": "sequences"}


def write_texts(folder, task):
    """Each text counts up from some id."""

    def example(n):
        x = [(n * 7 + i) % 64 for i in range(2 + n * 5 % 13)]
        following = [-100] * (len(x) // 2) + [(i + 1) % 64 for i in x[len(x) // 2 :]]
        return {"x": x, "y": following if task == "generate" else x[0] // 22}

    return _write_splits(folder, example)


def write_prompts(folder):
    """Prompts that share prefixes of many lengths, and answers that count up."""

    def example(n):
        prompt = [*range(n % 3 * 25 + 5), *(n >> bit & 1 for bit in range(n % 4))]
        answer = [(n * 7 + i) % 64 for i in range(1 + n * 5 % 9)]
        return {"x": prompt + answer[:-1], "y": [-100] * (len(prompt) - 1) + answer}

    return _write_splits(folder, example)


def job_in(folder, name):
    """One of JOBS or PROMPTS, with its checkpoint and its data. Its paths start from `folder`."""
    if name == PROMPTS:
        job = job_in(folder, "pretrained-llama")
        return job | {"data": write_prompts(folder), "model": job["model"] | {"lora": {"rank": 3}}}
    task = JOBS[name]["model"]["task"]
    write_checkpoint(folder / "base", BERT if task == "classify" else LLAMA)
    train = {"batch": 19, "steps": 8}
    return {"seed": 7, "data": write_texts(folder, task), "train": train} | JOBS[name]
