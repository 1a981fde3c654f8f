"""The Vision Transformer."""

from typing import ClassVar

from singa_py.graph import Expression
from singa_py.pretrained.blocks import Block, activate
from singa_py.pretrained.families.family import Size
from singa_py.pretrained.families.patches import PatchTransformer


class Vit(PatchTransformer, frozen=True, kw_only=True):
    intermediate_size: Size = 3072

    class_name = "ViT"
    prefix = "vit"
    renamed: ClassVar[dict[str, str]] = {
        "encoder.layer": "layers",
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    }

    def _layer(self, x: Expression, first_only: bool, block: Block) -> Expression:
        eps, dropout = self.layer_norm_eps, self.hidden_dropout_prob
        mixed = self._attention(block, block.layer_norm("layernorm_before", x, eps), first_only)
        x = block.dropout(mixed, dropout) + (x[:1] if first_only else x)
        normed = block.layer_norm("layernorm_after", x, eps)
        inner = block.linear("intermediate.dense", normed, self.intermediate_size)
        change = block.linear("output.dense", activate(self.hidden_act, inner), self.hidden_size)
        return block.dropout(change, dropout) + x

    def classify(self, model: Block, pictures: Expression, units: int) -> Expression:
        return model.linear("classifier", self.hidden(model, pictures, first_only=True)[0], units)
