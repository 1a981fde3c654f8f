"""Imports transformers' own classes, at tiny sizes and with random weights.

python -m benchmarks.modules.transformers_families [NAME]...

An import passes only if the self-check finds PyTorch's loss, output and gradients.
"""

import sys
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from singa_py.pytorch.importer import ImportRefused, import_module

_WORDS, _TOKENS, _SIDE = 23, 6, 32
_TEXT = {"vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_WIDE = _LAYER | {"intermediate_size": 24}
_DECODER = _WIDE | {"num_key_value_heads": 1, "head_dim": 8}
_PATCHES = _WIDE | {"image_size": _SIDE, "patch_size": 16}
_STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
_BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "decoder_start_token_id": 2}
_BART |= {
    f"{x}coder_{y}": n for x in ("en", "de") for y, n in [("attention_heads", 2), ("ffn_dim", 24)]
}

_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "fill": "AutoModelForMaskedLM",
    "generate": "AutoModelForCausalLM",
    "translate": "AutoModelForSeq2SeqLM",
    "pictures": "AutoModelForImageClassification",
}


class TinyFamily(NamedTuple):
    task: str
    settings: dict[str, Any]


MAIN = {
    "bert": TinyFamily("classify", _WIDE),
    "gpt2": TinyFamily("generate", _LAYER),
    "llama": TinyFamily("generate", _DECODER),
    "t5": TinyFamily(
        "translate",
        {
            "d_model": 16,
            "d_kv": 8,
            "d_ff": 24,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 0,
        }
        | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 8},
    ),
    "resnet": TinyFamily("pictures", _STAGES | {"embedding_size": 8}),
    "convnext": TinyFamily("pictures", _STAGES | {"num_stages": 2, "drop_path_rate": 0.2}),
}
OTHERS = {
    "roberta": TinyFamily("fill", _WIDE),
    "distilbert": TinyFamily("classify", _LAYER | {"hidden_dim": 24}),
    "albert": TinyFamily("classify", _WIDE | {"embedding_size": 8}),
    "electra": TinyFamily("classify", _WIDE | {"embedding_size": 8}),
    "deberta-v2": TinyFamily(
        "classify",
        _WIDE
        | {"pooler_hidden_size": 16, "relative_attention": True, "pos_att_type": ["c2p", "p2c"]},
    ),
    "modernbert": TinyFamily("classify", _WIDE | {"cls_token_id": 1, "sep_token_id": 2}),
    "gpt_neox": TinyFamily("generate", _WIDE),
    "opt": TinyFamily("generate", _LAYER | {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    "bloom": TinyFamily("generate", _LAYER),
    "mistral": TinyFamily("generate", _DECODER | {"sliding_window": 4}),
    "qwen3": TinyFamily("classify", _DECODER),
    "gemma2": TinyFamily("generate", _DECODER),
    "phi3": TinyFamily("generate", _WIDE),
    "mixtral": TinyFamily("generate", _DECODER | {"num_local_experts": 3}),
    "bart": TinyFamily("translate", _BART),
    "vit": TinyFamily("pictures", _PATCHES),
    "dinov2": TinyFamily("pictures", _LAYER | {"image_size": _SIDE, "patch_size": 16}),
    "swin": TinyFamily(
        "pictures",
        {
            "image_size": _SIDE,
            "embed_dim": 8,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
    ),
    "mobilenet_v2": TinyFamily(
        "pictures", {"image_size": _SIDE, "depth_multiplier": 0.1, "finegrained_output": False}
    ),
    "regnet": TinyFamily("pictures", _STAGES | {"embedding_size": 8, "groups_width": 4}),
}


def build(name: str) -> torch.nn.Module:
    task, settings = (MAIN | OTHERS)[name]
    settings = settings if task == "pictures" else _TEXT | settings
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **settings)
    model: torch.nn.Module = getattr(transformers, _CLASSES[task]).from_config(config)
    return model


def examples(name: str, rows: int = 6) -> dict[str, np.ndarray]:
    """Texts are padded, and their padding has no label."""
    task, generator = (MAIN | OTHERS)[name].task, np.random.default_rng(0)
    classes = generator.integers(2, size=rows)
    if task == "pictures":
        pixels = generator.standard_normal((rows, 3, _SIDE, _SIDE), np.float32)
        return {"pixel_values": pixels, "labels": classes}
    is_real = np.arange(_TOKENS) < generator.integers(3, _TOKENS + 1, (rows, 1))
    ids = generator.integers(3, _WORDS, (rows, _TOKENS)) * is_real
    labels = classes if task == "classify" else np.where(is_real, ids, -100)
    return {"input_ids": ids, "attention_mask": is_real.astype(np.int64), "labels": labels}


def main() -> None:
    names, passed = sys.argv[1:] or [*MAIN, *OTHERS], 0
    for name in names:
        try:
            import_module(build(name), examples(name), own_loss=True)
        except ImportRefused as refusal:
            print(f"{name}: {refusal}", flush=True)
        else:
            passed += 1
            print(f"{name}: passed", flush=True)
    print(f"{passed} of {len(names)} passed, with transformers {transformers.__version__}")


if __name__ == "__main__":
    main()
