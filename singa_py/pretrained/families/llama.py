"""Llama, which SmolLM2 also is."""

from functools import partial

from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block, activate
from singa_py.pretrained.families.family import Chance, Decoder, Depth, Positive, Size
from singa_py.pretrained.families.rotary import Base, Rope
from singa_py.pretrained.tokens import Keep, Tokens, kept_together


class Llama(Decoder, frozen=True, kw_only=True):
    vocab_size: Size = 32000
    hidden_size: Size = 4096
    intermediate_size: Size = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Size = 32
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Activation = "silu"
    max_position_embeddings: Size = 2048
    rms_norm_eps: Positive = 1e-6
    attention_dropout: Chance = 0.0
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Base = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None

    class_name = "Llama"
    prefix = "model"
    token_table = "model.embed_tokens.weight"
    lora_targets = ("q_proj", "v_proj")
    fixed = Decoder.fixed | {"rope_interleaved": False, "partial_rotary_factor": 1.0}

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings

    @property
    def has_dropout(self) -> bool:
        return self.attention_dropout > 0

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias

    def hidden(self, model: Block, tokens: Tokens, keep: Keep | None = None) -> Expression:
        body, width, last = model / self.prefix, self.hidden_size, self.num_hidden_layers - 1
        x = tokens.embedded(body, "embed_tokens", self.vocab_size, width, self.pad_token_id)
        for i in range(self.num_hidden_layers):
            layer = partial(self._layer, tokens, x, keep if i == last else None)
            x = body.layer(f"layers.{i}", "transformer", layer)
        return body.rms_norm("norm", x, self.rms_norm_eps)

    def _layer(self, tokens: Tokens, x: Expression, keep: Keep | None, block: Block) -> Expression:
        width, eps = self.hidden_size, self.rms_norm_eps
        normed = block.rms_norm("input_layernorm", x, eps)
        x, mixed = kept_together(keep, x, self._attend(tokens, normed, block / "self_attn"))
        x += block.linear("self_attn.o_proj", mixed, width, self.attention_bias)
        normed, mlp = block.rms_norm("post_attention_layernorm", x, eps), block / "mlp"
        gate = mlp.linear("gate_proj", normed, self.intermediate_size, self.mlp_bias)
        up = mlp.linear("up_proj", normed, self.intermediate_size, self.mlp_bias)
        inner = activate(self.hidden_act, gate) * up
        return x + mlp.linear("down_proj", inner, width, self.mlp_bias)

    def _attend(self, tokens: Tokens, x: Expression, block: Block) -> Expression:
        heads = self.num_attention_heads
        kv_heads, size = (
            self.num_key_value_heads or heads,
            self.head_dim or self.hidden_size // heads,
        )
        counts = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
        qkv = [block.linear(name, x, n * size, self.has_qkv_bias) for name, n in counts.items()]
        rope = self.rope_scaling or self.rope_parameters or Rope()
        return tokens.attend(
            block,
            qkv,
            heads,
            causal=True,
            dropout=self.attention_dropout,
            kv_heads=kv_heads,
            rotary=rope.frequencies(self.rope_theta, size, self.most_tokens),
        )
