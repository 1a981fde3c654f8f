"""Tiny random models that transformers makes, with data and jobs for them."""

import json

import numpy as np
import pytest

import singa_py

VOCABULARY, EXAMPLES, BATCH, STEPS, RATE = 40, 12, 4, 5, 0.05
_ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "max_position_embeddings": 14,
}
_QUIET = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DECODER = _ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 2}
_PATCHES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_PATCHES |= {"image_size": 16, "patch_size": 4}
CONFIGS = {
    "bert": _ENCODER | _QUIET,
    "roberta": _ENCODER | _QUIET,
    "xlm-roberta": _ENCODER | _QUIET,
    "distilbert": {"vocab_size": VOCABULARY, "dim": 16, "n_layers": 2, "n_heads": 2}
    | {"hidden_dim": 24, "dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 14}
    | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0, "bos_token_id": 2}
    | {"eos_token_id": 2},
    "llama": _DECODER,
    "qwen2": _DECODER,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [2, 1]},
    "vit": _PATCHES | {"intermediate_size": 24},
    "dinov2": _PATCHES | {"mlp_ratio": 2},
}
PICTURE_FAMILIES = ("resnet", "vit", "dinov2")
SHUFFLED_LABELS = {0: "2", 1: "0", 2: "1"}
_LOADER = """
import json
import numpy as np

def load(root):
    stored = json.loads((root / "columns.json").read_text())
    columns = {
        name: np.array(x, np.float32 if name == "x" else None)
        if name in stored["arrays"] else [np.array(row) for row in x]
        for name, x in stored["columns"].items()
    }
    return {"train": columns, "test": columns}
"""


def auto_class(family, task):
    transformers = pytest.importorskip("transformers")
    if family in PICTURE_FAMILIES and task != "embed":
        return transformers.AutoModelForImageClassification
    names = {
        "embed": "AutoModel",
        "generate": "AutoModelForCausalLM",
        "fill": "AutoModelForMaskedLM",
    }
    return getattr(transformers, names.get(task, "AutoModelForSequenceClassification"))


def save_model(folder, family, task, dtype="float32", shard=None, **settings):
    """Every tensor is random, so that no bias or norm can be left out unnoticed."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | settings)
    model = auto_class(family, task).from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                tensor += (torch.rand_like if "running_var" in name else torch.randn_like)(
                    tensor
                ) / 5
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard or "1GB")
    return folder


def columns_for(family, task, size=(16, 16), pairs=False):
    """Ids include BERT's and the decoders' padding, which is then a token like any other."""
    rng = np.random.default_rng(0)
    ids = [0, *range(2, VOCABULARY)] if "roberta" in family else [0, 2, *range(VOCABULARY)]

    def texts():
        return [rng.choice(ids, n).tolist() for n in rng.integers(2, 12, EXAMPLES)]

    if family in PICTURE_FAMILIES:
        columns = {"x": rng.normal(size=(EXAMPLES, 3, *size)).astype(np.float32).tolist()}
    else:
        columns = {"x": texts()}
    if pairs:
        columns["types"] = [[int(i > len(x) / 2) for i in range(len(x))] for x in columns["x"]]
    if task == "embed":
        columns["match"] = texts()
    elif task == "generate":
        columns["y"] = [[-100] * (len(x) // 2) + [*x[len(x) // 2 + 1 :], 2] for x in columns["x"]]
    elif task == "classify":
        columns["y"] = (np.arange(EXAMPLES) % 3).tolist()
    else:
        columns["y"] = rng.normal(1.5, 2.0, EXAMPLES).tolist()
    return columns


def job_for(folder, columns, pretrained, task, **model):
    """Plain SGD on the examples in order."""
    folder.mkdir(exist_ok=True)
    is_pictures = np.ndim(columns["x"][0]) == 3
    arrays = ["x"] * is_pictures + ["y"] * (task in ("classify", "regress"))
    (folder / "columns.json").write_text(json.dumps({"columns": columns, "arrays": arrays}))
    (folder / "tiny_data.py").write_text(_LOADER)
    return {
        "data": {"root": str(folder), "python": f"{folder}/tiny_data.py:load", "normalize": "none"},
        "model": {"pretrained": str(pretrained), "task": task, **model},
        "train": {"batch": BATCH, "steps": STEPS, "shuffle": False},
        "updater": {"type": "sgd", "lr": RATE},
    }


def train(job, out):
    return singa_py.train(job, out, threads=1)
