"""GPT-2. Its linear layers store their weights with the inputs first."""

import math
from functools import partial
from typing import ClassVar

from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block, activate
from singa_py.pretrained.families.family import Chance, Decoder, Depth, Positive, Size
from singa_py.pretrained.tokens import Keep, Tokens, kept_together


class Gpt2(Decoder, frozen=True, kw_only=True):
    """`reorder_and_upcast_attn` needs no code: it only asks for float32."""

    vocab_size: Size = 50257
    n_positions: Size = 1024
    n_embd: Size = 768
    n_layer: Depth = 12
    n_head: Size = 12
    n_inner: Size | None = None
    activation_function: Activation = "gelu_new"
    resid_pdrop: Chance = 0.1
    embd_pdrop: Chance = 0.1
    attn_pdrop: Chance = 0.1
    layer_norm_epsilon: Positive = 1e-5
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    class_name = "GPT2"
    generator_suffix = "LMHeadModel"
    prefix = "transformer"
    token_table = "transformer.wte.weight"
    lora_targets = ("c_attn",)
    is_input_first = True
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "n_embd",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    }

    @property
    def most_tokens(self) -> int:
        return self.n_positions

    @property
    def has_dropout(self) -> bool:
        return any([self.resid_pdrop, self.embd_pdrop, self.attn_pdrop])

    def hidden(self, model: Block, tokens: Tokens, keep: Keep | None = None) -> Expression:
        body = model / self.prefix
        x = tokens.embedded(body, "wte", self.vocab_size, self.n_embd)
        x += body.embedding("wpe", tokens.positions(x), self.n_positions, self.n_embd)
        x = body.dropout(x, self.embd_pdrop)
        for i in range(self.n_layer):
            layer = partial(self._layer, tokens, x, keep if i == self.n_layer - 1 else None, i)
            x = body.layer(f"h.{i}", "transformer", layer)
        return body.layer_norm("ln_f", x, self.layer_norm_epsilon)

    def _layer(
        self, tokens: Tokens, x: Expression, keep: Keep | None, number: int, block: Block
    ) -> Expression:
        width, eps = self.n_embd, self.layer_norm_epsilon
        linear = partial(block.linear, input_first=True)
        scale = math.sqrt(self.n_head / width) if self.scale_attn_weights else 1.0
        if self.scale_attn_by_inverse_layer_idx:
            scale /= number + 1
        qkv = linear("attn.c_attn", block.layer_norm("ln_1", x, eps), 3 * width)
        mixed = tokens.attend(
            block / "attn", qkv, self.n_head, causal=True, dropout=self.attn_pdrop, scale=scale
        )
        x, mixed = kept_together(keep, x, mixed)
        x += block.dropout(linear("attn.c_proj", mixed, width), self.resid_pdrop)
        inner = linear("mlp.c_fc", block.layer_norm("ln_2", x, eps), self.n_inner or 4 * width)
        change = linear("mlp.c_proj", activate(self.activation_function, inner), width)
        return x + block.dropout(change, self.resid_pdrop)
