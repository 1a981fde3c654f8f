"""Models from the hub beside transformers. SINGA_PY_ALL_CHECKPOINTS=1 adds the large ones."""

import json
import os
import re

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import singa_py
from singa_py.errors import JobError
from singa_py.export.command import export
from singa_py.hub import Repository
from tests.pretrained import parity, tiny
from tests.pretrained.parity import Case, lora, transformers

pytestmark = pytest.mark.slow
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RATE = 0.0005  # on random inputs, larger steps make rounding errors grow quickly


def pictures(family, side):
    return Case(family, "classify", "", data={"size": (side, side)})


SMALL = {
    MINILM: Case("bert", "classify", "", data={"pairs": True}),
    "microsoft/resnet-18": pictures("resnet", 64),
}
LARGE = {
    "intfloat/e5-small-v2": Case("bert", "regress", ""),
    "google-bert/bert-base-uncased": Case("bert", "classify", ""),
    "distilbert/distilbert-base-uncased": Case("distilbert", "classify", ""),
    "FacebookAI/roberta-base": Case("roberta", "classify", ""),
    "FacebookAI/xlm-roberta-base": Case("xlm-roberta", "classify", "", model=lora()),
    "distilbert/distilgpt2": Case("gpt2", "generate", ""),
    "HuggingFaceTB/SmolLM2-135M-Instruct": Case("llama", "generate", "", model=lora()),
    "google/vit-base-patch16-224": pictures("vit", 48),
    "facebook/dinov2-small": pictures("dinov2", 42),
}
CHECKPOINTS = SMALL | (LARGE if os.environ.get("SINGA_PY_ALL_CHECKPOINTS") else {})


def without_dropout(name, folder):
    """The model's files in a folder. Draws cannot be compared, so the config asks for none."""
    try:
        repository = Repository(name, "test")
        weights = repository.weight_files()
    except JobError as error:
        pytest.skip(str(error))
    (folder / "1_Pooling").mkdir(parents=True)
    for file, text in repository.texts.items():
        (folder / file).write_text(text)
    for file, path in weights.items():
        (folder / file).symlink_to(path)
    config = repository.json("config.json")
    config |= {key: 0.0 for key in config if "dropout" in key or "pdrop" in key}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint(name, tmp_path):
    base = without_dropout(name, tmp_path / "base")
    parity.check(CHECKPOINTS[name], base, tmp_path, RATE, with_onnx=name in SMALL, tolerance=1e-4)


def test_timm_is_read_as_the_resnet_of_transformers(tmp_path):
    base, reference = without_dropout("timm/resnet18.a1_in1k", tmp_path / "base"), tmp_path / "own"
    config = transformers.ResNetConfig(
        depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=1000
    )
    config.save_pretrained(reference)
    stored, renamed = load_file(base / "model.safetensors"), {}
    for name in transformers.ResNetForImageClassification(config).state_dict():
        theirs = re.sub(
            r"resnet.encoder.stages.(\d).layers", lambda x: f"layer{int(x[1]) + 1}", name
        )
        for part, in_timm in {
            "resnet.embedder.embedder": "layer.0",
            "layer.0.convolution": "conv1",
            "layer.1.convolution": "conv2",
            "layer.0.normalization": "bn1",
            "layer.1.normalization": "bn2",
            "shortcut.convolution": "downsample.0",
            "shortcut.normalization": "downsample.1",
            "classifier.1": "fc",
        }.items():
            theirs = theirs.replace(part, in_timm)
        renamed[name] = stored.pop(theirs)
    assert not stored
    save_file(renamed, reference / "model.safetensors", {"format": "pt"})
    parity.check(
        pictures("resnet", 64), base, tmp_path, RATE, reference, with_onnx=False, tolerance=1e-4
    )


def test_sentence_transformers_gives_our_vectors(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    base = without_dropout(MINILM, tmp_path / "base")
    texts = [
        "My card has not come.",
        "Où est ma carte ?",
        "How do I top up, and what does it cost?",
    ]
    ids = transformers.AutoTokenizer.from_pretrained(base)(texts * 2).input_ids
    job = tiny.job_for(tmp_path, {"x": ids, "match": ids[1:] + ids[:1]}, base, "embed")
    job["updater"]["lr"] = RATE
    tiny.train(job, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out", "sentence-transformers")
    ours = singa_py.load(tmp_path / "run").predict({"x": ids[:3], "match": ids[:3]}).values
    model = library.SentenceTransformer(str(tmp_path / "out"))
    np.testing.assert_allclose(model.encode(texts), ours, rtol=0, atol=1e-5)
    assert model.max_seq_length in (256, 512)
    assert abs(library.SentenceTransformer(str(base)).encode(texts) - ours).max() > 1e-3
