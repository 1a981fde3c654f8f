"""BERT, which MiniLM and E5 also are."""

from functools import partial
from typing import ClassVar

from singa_py import graph
from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block, activate
from singa_py.pretrained.families.family import Chance, Depth, Positive, Size, TextFamily
from singa_py.pretrained.tokens import Keep, Tokens, first_token


class Bert(TextFamily, frozen=True, kw_only=True):
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    intermediate_size: Size = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Chance = 0.1
    attention_probs_dropout_prob: Chance = 0.1
    classifier_dropout: Chance | None = None
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    layer_norm_eps: Positive = 1e-12
    pad_token_id: int | None = 0

    class_name = "Bert"
    prefix = "bert"
    has_types = True
    optional: ClassVar[tuple[str, ...]] = ("bert.pooler.dense",)
    spare = ("pooler.dense.weight", "pooler.dense.bias")
    fixed = TextFamily.fixed | {"position_embedding_type": "absolute", "is_decoder": False}

    @property
    def first_position(self) -> int:
        return 0

    @property
    def most_tokens(self) -> int:
        return self.max_position_embeddings - self.first_position

    @property
    def head_dropout(self) -> float:
        own = self.classifier_dropout
        return self.hidden_dropout_prob if own is None else own

    def hidden(self, model: Block, tokens: Tokens, keep: Keep | None = None) -> Expression:
        body, last = model / self.prefix, self.num_hidden_layers - 1
        x = body.layer("embeddings", "embedding", partial(self._embeddings, tokens))
        for i in range(self.num_hidden_layers):
            layer = partial(self._layer, tokens, x, keep if i == last else None)
            x = body.layer(f"encoder.layer.{i}", "transformer", layer)
        return x

    def _embeddings(self, tokens: Tokens, block: Block) -> Expression:
        width, kinds = self.hidden_size, self.type_vocab_size
        x = tokens.embedded(block, "word_embeddings", self.vocab_size, width, self.pad_token_id)
        if types := tokens.types:
            x += block.embedding("token_type_embeddings", types, kinds, width)
        else:
            x += block.tensor("token_type_embeddings.weight", (kinds, width))[0]
        positions = tokens.positions(x, self.first_position)
        x += block.embedding("position_embeddings", positions, self.max_position_embeddings, width)
        x = block.layer_norm("LayerNorm", x, self.layer_norm_eps)
        return block.dropout(x, self.hidden_dropout_prob)

    def _layer(self, tokens: Tokens, x: Expression, keep: Keep | None, block: Block) -> Expression:
        own, width, kept = block / "attention.self", self.hidden_size, keep(x) if keep else x
        inputs = {"query": kept, "key": x, "value": x}
        qkv = [own.linear(name, given, width) for name, given in inputs.items()]
        heads, dropout = self.num_attention_heads, self.attention_probs_dropout_prob
        mixed = tokens.attend(own, qkv, heads, causal=False, dropout=dropout)
        x = self._output(block / "attention.output", mixed, kept)
        inner = block.linear("intermediate.dense", x, self.intermediate_size)
        return self._output(block / "output", activate(self.hidden_act, inner), x)

    def _output(self, block: Block, x: Expression, residual: Expression) -> Expression:
        x = block.dropout(block.linear("dense", x, self.hidden_size), self.hidden_dropout_prob)
        return block.layer_norm("LayerNorm", x + residual, self.layer_norm_eps)

    def classify(self, model: Block, tokens: Tokens, units: int) -> Expression:
        first = self.hidden(model, tokens, first_token)[0]
        pooled = graph.tanh(model.linear("bert.pooler.dense", first, self.hidden_size))
        return model.linear("classifier", model.dropout(pooled, self.head_dropout), units)
