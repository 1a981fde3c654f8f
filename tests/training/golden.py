"""Jobs whose results are stored in golden.json, so that any machine checks the same bits.

`python -m tests.training.golden` checks them in one process, and needs no test packages.
After adding a job, or raising `singa_py.kernels.NUMERICS`, run it with --renew.
"""

import argparse
import io
import json
import platform
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import singa_py
from singa_py.halves import BFLOAT16
from singa_py.job.building.modules.stored import Provenance, StoredModule
from singa_py.kernels import NUMERICS
from singa_py.kernels.lang import target
from singa_py.pytorch.program import decode
from singa_py.run import tensors
from tests.pretrained import synthetic
from tests.training.harness import EXAMPLE, write_job

STORED = Path(__file__).with_suffix(".json")

JOBS = {
    "images": {
        "data": {"normalize": "standard"},
        "model": {
            "layers": [
                {"type": "conv2d", "filters": 7, "kernel": 3, "padding": 1},
                {"type": "relu"},
                {"type": "max_pool2d", "kernel": 3, "stride": 1},
                {"type": "conv2d", "filters": 19, "kernel": [3, 2], "stride": 2, "padding": [1, 0]},
                {"type": "tanh"},
                {"type": "flatten"},
                {"type": "dropout", "p": 0.3},
                {"type": "linear", "units": 33},
                {"type": "sigmoid"},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
        },
        "updater": {
            "type": "sgd",
            "lr": 0.5,
            "momentum": 0.9,
            "weight_decay": 1e-3,
            "clip_norm": 0.4,
            "schedule": {"type": "cosine", "min_lr": 0.01},
        },
    },
    "convolutions": {
        "data": {"normalize": "standard"},
        "model": {
            "layers": [
                {"type": "conv2d", "filters": 18, "kernel": 3, "dilation": [1, 2], "padding": 2},
                {
                    "type": "batch_norm",
                    "tensors": {"bias": {"init": {"type": "constant", "value": 3}}},
                },
                {"type": "relu6"},
                {"type": "conv2d", "filters": 18, "kernel": 3, "groups": 18, "stride": [2, 1]},
                {"type": "batch_norm", "frozen_statistics": True},
                {"type": "relu"},
                {"type": "conv_transpose2d", "filters": 18, "kernel": 2, "groups": 9, "stride": 2},
                {"type": "upsample", "size": [5, 7], "mode": "bilinear"},
                {"type": "pad", "padding": [2, 0, 1, 1], "mode": "replicate"},
                {"type": "conv2d", "filters": 6, "kernel": 2, "groups": 2},
                {"type": "adaptive_max_pool2d", "size": 5},
                {"type": "adaptive_avg_pool2d", "size": 3},
                {"type": "relu6"},
                {"type": "flatten"},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
        },
        "updater": {"type": "adam", "lr": 0.01},
    },
    # The second convolution has large tiles and two bands a grain, and the third small tiles.
    "winograd": {
        "data": {"normalize": "standard"},
        "model": {
            "layers": [
                {"type": "conv2d", "filters": 17, "kernel": 3, "padding": 1},
                {"type": "upsample", "size": [23, 24], "mode": "bilinear"},
                {"type": "conv2d", "filters": 21, "kernel": 3, "padding": 1},
                {"type": "relu"},
                {"type": "max_pool2d", "kernel": [2, 3]},
                {"type": "conv2d", "filters": 35, "kernel": 3},
                {"type": "relu"},
                {"type": "flatten"},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
            "fast_algorithms": True,
        },
        "train": {"batch": 37, "steps": 5},
        "updater": {"type": "adam", "lr": 0.003},
    },
    "ensemble": {
        "data": {
            "train": "train.csv",
            "test": "test.csv",
            "columns": {"bright": "text"},
            "normalize": "robust",
            "soft_clip": 3,
        },
        "model": {
            "layers": [
                {"type": "piecewise_linear", "bins": 5, "units": 3},
                {"type": "scale", "initial": 0.5, "lr_scale": 5},
                {"type": "linear", "units": 9},
                {"type": "relu"},
                {"type": "dropout", "p": 0.2},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
            "members": 3,
            "folds": 2,
        },
        "train": {"batch": 37, "epochs": 8, "average": 0.3, "early_stopping": {"patience": 2}},
        "updater": {"type": "adamw", "lr": 0.02},
    },
    "regression": {
        "data": {"normalize": "unit"},
        "model": {
            "layers": [
                {"type": "flatten"},
                {"type": "linear", "units": 21, "frozen": True},
                {"type": "linear", "units": 13, "bias": False},
                {"type": "relu"},
                {"type": "linear", "units": 1},
            ],
            "loss": "mse",
        },
        "updater": {"type": "adagrad", "lr": 0.1},
    },
    # The frozen layers' tensors are stored as float16 and bfloat16.
    "halves": {
        "model": {
            "layers": [
                {"type": "flatten"},
                {"type": "linear", "units": 19},
                {"type": "linear", "units": 3, "frozen": True, "name": "float16"},
                {"type": "linear", "units": 10, "frozen": True, "name": "bfloat16"},
            ],
            "loss": "cross_entropy",
            "init_from": "halves.safetensors",
        },
        "updater": {"type": "sgd", "lr": 0.1},
    },
    "plain-sgd": {
        "data": {"normalize": "none"},
        "model": {
            "layers": [{"type": "flatten"}, {"type": "linear", "units": 10}],
            "loss": "cross_entropy",
        },
        "updater": {"type": "sgd", "lr": 0.01},
    },
    # Each pixel is an id.
    "tables": {
        "model": {
            "layers": [
                {"type": "embedding", "units": 3, "rows": 9000, "sparse": True},
                {"type": "avg_pool2d", "kernel": [2, 1]},
                {"type": "batch_norm"},
                {"type": "flatten", "name": "pixels"},
                {"type": "embedding", "units": 1, "inputs": ["x"], "lr_scale": 0.5},
                {"type": "conv2d", "filters": 8, "kernel": 1},
                {"type": "flatten", "name": "inks"},
                {"type": "concat", "inputs": ["pixels", "inks"]},
                {"type": "linear", "units": 10},
            ],
            "loss": {"type": "cross_entropy", "label_smoothing": 0.1, "class_weights": [1, 2] * 5},
        },
        "updater": {
            "type": "adamax",
            "clip_norm": 0.2,
            "schedule": {"type": "step", "step_size": 9},
        },
    },
    # Each row of an image is a time.
    "sequences": {
        "model": {
            "layers": [
                {"type": "positions", "std": 0.1},
                {"type": "transformer", "heads": 2, "hidden": 19, "dropout": 0.1, "name": "block"},
                {"type": "lstm", "units": 8, "name": "first"},
                {"type": "lstm", "units": 8, "tie": "first", "name": "second"},
                {"type": "add", "inputs": ["block", "second"]},
                {"type": "gru", "units": 17, "last": True},
                {"type": "gelu", "approximate": "tanh"},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
        },
        "updater": {"type": "adamw", "lr": 0.01, "schedule": {"type": "linear", "warmup": 5}},
    },
    # 53 times are more than one block of queries, at every vector width.
    "encoder-decoder": {
        "model": {
            "layers": [
                {"type": "flatten", "name": "pixels"},
                {"type": "linear", "units": 16, "name": "state"},
                {"type": "linear", "units": 53, "inputs": ["pixels"], "name": "bias"},
                {"type": "relu", "name": "mask"},
                {"type": "linear", "units": 53, "inputs": ["x"]},
                {"type": "transpose", "name": "times"},
                {
                    "type": "transformer",
                    "heads": 2,
                    "kv_heads": 1,
                    "hidden": 5,
                    "rotary": 100,
                    "attention_dropout": 0.2,
                    "inputs": ["times", "x", "bias", "mask"],
                    "takes": ["memory", "bias", "mask"],
                    "name": "block",
                },
                {
                    "type": "lstm",
                    "units": 4,
                    "layers": 2,
                    "bidirectional": True,
                    "dropout": 0.1,
                    "inputs": ["block", "state", "state"],
                    "name": "lstm",
                },
                {
                    "type": "gru",
                    "units": 8,
                    "bidirectional": True,
                    "last": True,
                    "inputs": ["lstm", "state"],
                },
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
        },
        "train": {"batch": 37, "steps": 5},
        "updater": {"type": "adam", "lr": 0.01},
    },
    # An image is the places of its dark pixels, and so has a length of its own.
    "ragged": {
        "data": {"train": "train.jsonl", "test": "test.jsonl", "format": "sequences"},
        "model": {
            "layers": [
                {"type": "embedding", "units": 6},
                {"type": "positions", "std": 0.1},
                {"type": "transformer", "heads": 2, "hidden": 19, "dropout": 0.1, "causal": False},
                {"type": "lstm", "units": 5, "bidirectional": True, "name": "states"},
                {"type": "time_pool", "mode": "max", "name": "largest"},
                {"type": "time_pool", "inputs": ["states"], "name": "mean"},
                {"type": "concat", "inputs": ["largest", "mean"]},
                {"type": "linear", "units": 10},
            ],
            "loss": "cross_entropy",
        },
        "updater": {"type": "adam", "lr": 0.02},
    },
    "norms-and-noise": {
        "data": {"normalize": "unit", "mean": [0.02], "std": [0.03]},
        "model": {
            "layers": [
                {"type": "tanh", "scale": 1e9},
                {"type": "sin", "name": "large_angles"},
                {"type": "gaussian_noise", "std": 0.1, "inputs": ["x"], "name": "noisy"},
                {"type": "concat", "inputs": ["large_angles", "noisy"]},
                {"type": "conv2d", "filters": 18, "kernel": 2, "padding": 1},
                {"type": "group_norm", "groups": 2},
                {"type": "silu"},
                {"type": "cumsum"},
                {"type": "instance_norm"},
                {"type": "flatten"},
                {"type": "linear", "units": 19},
                {"type": "rms_norm"},
                {"type": "linear", "units": 10},
            ],
            "loss": {"type": "cross_entropy", "soft_labels": True},
        },
        "updater": {"type": "adam", "lr": 0.003},
    },
    "activations": {
        "model": {
            "layers": [
                {"type": "flatten"},
                {"type": "linear", "units": 19},
                *(
                    {"type": kind}
                    for kind in ("elu", "sin", "leaky_relu", "erf", "softplus", "cos")
                ),
                {"type": "linear", "units": 1},
            ],
            "loss": {"type": "huber", "delta": 2},
        },
        "updater": {"type": "adam", "lr": 0.03},
    },
    **{
        f"binary-{kind}": {
            "model": {
                "layers": [{"type": "flatten"}, {"type": "linear", "units": 1}],
                "loss": "binary_cross_entropy",
            },
            "updater": {"type": kind, "schedule": {"type": "exponential", "gamma": 0.99}},
        }
        for kind in ("nesterov", "rmsprop", "adadelta")
    },
}
# The example brings adam, a CSV file and a holdout.
NAMES = ["example", "module", *JOBS, *synthetic.JOBS, synthetic.PROMPTS]


def _write_halves(path):
    def values(*shape):
        """Of both signs, and from subnormal in float16 up to about 1."""
        places = np.arange(np.prod(shape)).reshape(shape)
        return np.ldexp(places * 37 % 255 - 127, -7 - 17 * (places % 5 == 0)).astype(np.float32)

    stored = {"float16.weight": values(3, 19), "float16.bias": values(3)}
    stored = {name: x.astype(np.float16) for name, x in stored.items()}
    for name, x in {"bfloat16.weight": values(10, 3), "bfloat16.bias": values(10)}.items():
        stored[name] = (x.view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    path.write_bytes(b"".join(tensors.encode(stored, keep_halves=True)))


def _write_sequences(path, images, labels):
    with path.open("w") as file:
        for image, label in zip(images, labels.tolist(), strict=True):
            print(json.dumps({"x": np.flatnonzero(image > 12).tolist(), "y": label}), file=file)


def _write_table(path, images, labels):
    """A row of pixels, and a text that names the bright ones."""
    lines = ["a,b,c,d,e,f,bright,digit"]
    for image, label in zip(images, labels, strict=True):
        words = " ".join(f"at{place}" for place in np.flatnonzero(image > 14))
        lines.append(",".join(map(str, [*image[4, 1:7], words, label])))
    path.write_text("\n".join(lines))


def _module_job(folder):
    """A program of version 1, as the importer wrote it. It has the ops that only modules use."""
    program, values = decode(STORED.with_name("golden_module.json").read_bytes()), {}
    for name, spec in program.tensors.items():
        places = np.arange(np.prod(spec.shape, dtype=int)).reshape(spec.shape)
        values[name] = np.array((places * 37 % 23 - 11) / 32 + ("_var" in name), spec.dtype)
    path = folder / "module.safetensors"
    StoredModule(program, values, Provenance("Net", "{}", None)).write(path)
    return {"model": {"torch": str(path)}, "updater": {"type": "sgd", "lr": 0.1}}


def job_file(name, folder):
    if name == "example":
        return EXAMPLE
    if name in (*synthetic.JOBS, synthetic.PROMPTS):
        return write_job(folder, synthetic.job_in(folder, name))
    if name == "halves":
        _write_halves(folder / "halves.safetensors")
    table = np.loadtxt(EXAMPLE.with_suffix(".csv"), np.uint8, delimiter=",", skiprows=1)
    x, y = table[:, :-1].reshape(-1, 8, 8), table[:, -1]
    y = y % 2 if name.startswith("binary") else y
    if name == "norms-and-noise":
        y = (y[:, None] == np.arange(10)) * np.float32(0.75) + np.float32(0.025)
    # Five grains, of which the last is short, and a short last batch.
    job = {"seed": 7, "train": {"batch": 37, "epochs": 12}}
    job |= _module_job(folder) if name == "module" else JOBS[name]
    if name == "module":
        job["train"]["grain"] = 8
    splits = {"train": (x[:130], y[:130]), "test": (x[-50:], y[-50:])}
    if name == "ensemble":
        for split, (images, labels) in splits.items():
            _write_table(folder / f"{split}.csv", images, labels)
        return write_job(folder, job)
    if name == "ragged":
        for split, (images, labels) in splits.items():
            _write_sequences(folder / f"{split}.jsonl", images, labels)
        return write_job(folder, job)
    return write_job(folder, job, **splits)


def outcome(run):
    return _outcome(run.result)


def _outcome(result):
    return {key: result[key] for key in ("digest", "test")}


def _train(name):
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
        return _outcome(singa_py.train(job_file(name, Path(folder)), Path(folder, "run")))


def check():
    stored = json.loads(STORED.read_text())
    print(
        f"Python {platform.python_version()} and NumPy {np.__version__} on {platform.machine()} "
        f"({target.CPU}), with vectors of {target.WIDTH} floats"
    )
    differing = []
    for name in NAMES:
        found = _train(name)
        if found == stored[name]:
            print(f"{name}: same bits", flush=True)
        else:
            print(f"{name}: {found}\nis not the stored {stored[name]}", flush=True)
            differing.append(name)
    if differing:
        sys.exit(f"The bits of {', '.join(differing)} are not the stored ones.")


def renew():
    stored = json.loads(STORED.read_text())
    results = {}
    for name in NAMES:
        results[name] = _train(name)
        if stored["numerics"] == NUMERICS and stored.get(name, results[name]) != results[name]:
            sys.exit(f"The bits of {name} have changed. Undo that, or raise NUMERICS.")
    STORED.write_text(json.dumps({"numerics": NUMERICS, **results}, indent=2) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--renew", action="store_true", help="store the results in golden.json")
    if parser.parse_args().renew:
        renew()
    else:
        check()
