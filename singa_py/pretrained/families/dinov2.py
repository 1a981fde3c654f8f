"""DINOv2."""

from typing import ClassVar

from singa_py import graph
from singa_py.graph import Dim, Expression
from singa_py.pretrained.blocks import Block, activate
from singa_py.pretrained.families.family import Chance, Positive
from singa_py.pretrained.families.patches import PatchTransformer, Sides


class Dinov2(PatchTransformer, frozen=True, kw_only=True):
    mlp_ratio: Positive = 4
    layer_norm_eps: Positive = 1e-6
    patch_size: Sides = 14
    drop_path_rate: Chance = 0.0

    class_name = "Dinov2"
    prefix = "dinov2"
    spare = ("embeddings.mask_token",)
    fixed = PatchTransformer.fixed | {"use_swiglu_ffn": False}
    renamed: ClassVar[dict[str, str]] = {
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "attention.output.dense": "attention.o_proj",
    }

    def _layer(self, x: Expression, first_only: bool, block: Block) -> Expression:
        width, eps = self.hidden_size, self.layer_norm_eps
        mixed = self._attention(block, block.layer_norm("norm1", x, eps), first_only=False)
        x += self._scaled(block / "layer_scale1", mixed)
        normed = block.layer_norm("norm2", x, eps)
        inner = block.linear("mlp.fc1", normed, int(width * self.mlp_ratio))
        change = block.linear("mlp.fc2", activate(self.hidden_act, inner), width)
        return x + self._scaled(block / "layer_scale2", change)

    def _scaled(self, block: Block, change: Expression) -> Expression:
        """In training, a random share of the examples skip the branch."""
        change *= block.tensor("lambda1", (self.hidden_size,))
        if not (self.drop_path_rate and block.scope.training):
            return change
        ones = graph.current_graph().add_input(Dim((1,), change.dim.batch), [], [], default=1.0)
        return change * block.dropout(ones, self.drop_path_rate)

    def classify(self, model: Block, pictures: Expression, units: int) -> Expression:
        x = self.hidden(model, pictures, first_only=False)
        return model.linear("classifier", graph.concat([x[0], graph.mean(x[1:], 0)]), units)
