"""Tiny checkpoints with tokenizers, made without PyTorch, and jobs on tables of text for them."""

import csv
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from singa_py.job.sources.sources import load_source
from singa_py.job.spec.load import job_from_dict

WIDTH, POSITIONS = 16, 200
END, START = "<|end|>", "<|start|>"
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role + '\\n' + m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film", "na", "007", "a", ","]


def _save(folder, config, shapes, files):
    folder.mkdir(parents=True)
    draw = np.random.default_rng(0).standard_normal
    tensors = {name: draw(shape, np.float32) / 3 for name, shape in shapes.items()}
    tensors |= {name: x + 1 for name, x in tensors.items() if name.lower().endswith("norm.weight")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    for name, content in ({"config.json": config} | files).items():
        text = content if isinstance(content, str) else json.dumps(content)
        (folder / name).write_text(text, "utf-8")
    return folder


def _sizes(family, vocabulary):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "max_position_embeddings": POSITIONS}
    return {"model_type": family, "vocab_size": vocabulary, **sizes}


def save_encoder(folder, **files):
    """A BERT whose tokenizer.json pads and truncates, as MiniLM's does."""
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.BertWordPieceTokenizer({word: at for at, word in enumerate(WORDS)})
    tokenizer.enable_padding(length=4)
    tokenizer.enable_truncation(4)
    tables = {"word": len(WORDS), "position": POSITIONS, "token_type": 2}
    shapes = {f"embeddings.{x}_embeddings.weight": (rows, WIDTH) for x, rows in tables.items()}
    layer = "encoder.layer.0"
    linear = [f"{layer}.attention.self.{x}" for x in ("query", "key", "value")]
    linear += [f"{layer}.{x}.dense" for x in ("attention.output", "intermediate", "output")]
    norms = [
        f"{x}.LayerNorm" for x in ("embeddings", f"{layer}.attention.output", f"{layer}.output")
    ]
    for name in [*linear, "pooler.dense", *norms]:
        shapes[f"{name}.weight"] = (WIDTH,) if name in norms else (WIDTH, WIDTH)
        shapes[f"{name}.bias"] = (WIDTH,)
    files = {"tokenizer.json": tokenizer.to_str()} | files
    return _save(folder, _sizes("bert", len(WORDS)), shapes, files)


def tokenizer_of_bytes(template=TEMPLATE):
    """The files of a tokenizer with a token for each byte, which puts START before a text."""
    tokenizers = pytest.importorskip("tokenizers")
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.ByteLevelBPETokenizer({x: at for at, x in enumerate(alphabet)}, [])
    tokenizer.add_special_tokens([END, START])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{START} $A", pair=f"{START} $A $B", special_tokens=[(START, 257)]
    )
    settings = {"eos_token": END, "bos_token": START, "chat_template": template}
    return {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}


def save_decoder(folder, template=TEMPLATE):
    layer = "model.layers.0"
    shapes = {f"{layer}.self_attn.{x}_proj.weight": (WIDTH, WIDTH) for x in "qkvo"}
    shapes |= {f"{layer}.mlp.{x}_proj.weight": (WIDTH, WIDTH) for x in ("gate", "up", "down")}
    norms = "model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"
    shapes |= {f"{name}.weight": (WIDTH,) for name in norms}
    shapes |= {f"{name}.weight": (258, WIDTH) for name in ("model.embed_tokens", "lm_head")}
    config = _sizes("llama", 258) | {"eos_token_id": 256}
    return _save(folder, config, shapes, tokenizer_of_bytes(template))


def write_table(path, *rows):
    """The first row has the names. A path that ends in .jsonl gets JSON Lines."""
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(dict(zip(rows[0], x, strict=True))) + "\n" for x in rows[1:])
        else:
            csv.writer(file).writerows(rows)
    return path


def job_for(pretrained, task, path, model=(), steps=2, lr=0.01, **data):
    return {
        "data": {"train": str(path), **data},
        "model": {"pretrained": str(pretrained), "task": task, **dict(model)},
        "train": {"batch": 4, "steps": steps},
        "updater": {"type": "adamw", "lr": lr},
    }


def source_for(pretrained, task, path, model=(), **data):
    job = job_for(pretrained, task, path, model, **data)
    return load_source(job_from_dict(job, path.with_name("job.toml")))


def ids_in(examples, column="x"):
    return [row.tolist() for row in examples.ragged(column).split()]
