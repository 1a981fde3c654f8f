"""DistilBERT."""

from functools import partial
from typing import ClassVar

from singa_py import graph
from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block, activate
from singa_py.pretrained.families.family import Chance, Depth, Size, TextFamily
from singa_py.pretrained.tokens import Keep, Tokens, first_token

_EPS = 1e-12


class DistilBert(TextFamily, frozen=True, kw_only=True):
    """`sinusoidal_pos_embds` needs no code: it only chose the first values of a stored table."""

    dim: Size = 768
    n_layers: Depth = 6
    n_heads: Size = 12
    hidden_dim: Size = 3072
    activation: Activation = "gelu"
    dropout: Chance = 0.1
    attention_dropout: Chance = 0.1
    seq_classif_dropout: Chance = 0.2
    max_position_embeddings: Size = 512
    pad_token_id: int | None = 0

    class_name = "DistilBert"
    prefix = "distilbert"
    head = ("pre_classifier", "classifier")
    lora_targets = ("q_lin", "v_lin")
    aliases: ClassVar[dict[str, str]] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings

    def hidden(self, model: Block, tokens: Tokens, keep: Keep | None = None) -> Expression:
        body = model / self.prefix
        x = body.layer("embeddings", "embedding", partial(self._embeddings, tokens))
        for i in range(self.n_layers):
            layer = partial(self._layer, tokens, x, keep if i == self.n_layers - 1 else None)
            x = body.layer(f"transformer.layer.{i}", "transformer", layer)
        return x

    def _embeddings(self, tokens: Tokens, block: Block) -> Expression:
        x = tokens.embedded(block, "word_embeddings", self.vocab_size, self.dim, self.pad_token_id)
        x += block.embedding("position_embeddings", tokens.positions(x), self.most_tokens, self.dim)
        return block.dropout(block.layer_norm("LayerNorm", x, _EPS), self.dropout)

    def _layer(self, tokens: Tokens, x: Expression, keep: Keep | None, block: Block) -> Expression:
        own, kept = block / "attention", keep(x) if keep else x
        inputs = {"q_lin": kept, "k_lin": x, "v_lin": x}
        qkv = [own.linear(name, given, self.dim) for name, given in inputs.items()]
        mixed = tokens.attend(own, qkv, self.n_heads, causal=False, dropout=self.attention_dropout)
        x = block.layer_norm("sa_layer_norm", own.linear("out_lin", mixed, self.dim) + kept, _EPS)
        inner = activate(self.activation, block.linear("ffn.lin1", x, self.hidden_dim))
        change = block.dropout(block.linear("ffn.lin2", inner, self.dim), self.dropout)
        return block.layer_norm("output_layer_norm", change + x, _EPS)

    def classify(self, model: Block, tokens: Tokens, units: int) -> Expression:
        first = self.hidden(model, tokens, first_token)[0]
        pooled = graph.relu(model.linear("pre_classifier", first, self.dim))
        return model.linear("classifier", model.dropout(pooled, self.seq_classif_dropout), units)
