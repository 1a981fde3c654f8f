"""Qwen2 and Qwen2.5: Llama with biases on its queries, keys and values."""

from typing import Literal

from singa_py.pretrained.families.family import Size
from singa_py.pretrained.families.llama import Llama


class Qwen2(Llama, frozen=True, kw_only=True):
    vocab_size: Size = 151936
    intermediate_size: Size = 22016
    num_key_value_heads: Size | None = 32
    max_position_embeddings: Size = 32768
    layer_types: list[Literal["full_attention"]] | None = None

    class_name = "Qwen2"
    fixed = Llama.fixed | {"use_sliding_window": False, "attention_bias": False, "mlp_bias": False}

    @property
    def has_qkv_bias(self) -> bool:
        return True
