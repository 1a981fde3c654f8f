"""RoBERTa and XLM-R: BERT's body with later positions, and another head."""

from typing import Annotated

from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.pretrained.blocks import Block
from singa_py.pretrained.families.bert import Bert
from singa_py.pretrained.families.family import Size
from singa_py.pretrained.tokens import Tokens, first_token


class Roberta(Bert, frozen=True, kw_only=True):
    vocab_size: Size = 50265
    pad_token_id: Annotated[int, Meta(ge=0)] = 1

    class_name = "Roberta"
    prefix = "roberta"
    head = ("classifier.dense", "classifier.out_proj")
    optional = ()

    @property
    def first_position(self) -> int:
        return self.pad_token_id + 1

    def classify(self, model: Block, tokens: Tokens, units: int) -> Expression:
        head, dropout = model / "classifier", self.head_dropout
        first = head.dropout(self.hidden(model, tokens, first_token)[0], dropout)
        pooled = graph.tanh(head.linear("dense", first, self.hidden_size))
        return head.linear("out_proj", head.dropout(pooled, dropout), units)


class XlmRoberta(Roberta, frozen=True, kw_only=True):
    vocab_size: Size = 30522

    class_name = "XLMRoberta"
