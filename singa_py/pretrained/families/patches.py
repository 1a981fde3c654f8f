"""What ViT and DINOv2 share: a picture as a sequence of patches, and attention over those."""

from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block
from singa_py.pretrained.families.family import Chance, Depth, PictureFamily, Positive, Size

Pair = tuple[int, int]
# With tuple[Size, Size] in this union, msgspec 0.23 crashes Python's garbage collector.
Sides = Size | Annotated[tuple[Size, ...], Meta(min_length=2, max_length=2)]
_SHARPNESS = -0.75  # PyTorch's, for bicubic interpolation


def _pair(size: Sides) -> Pair:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def _bicubic(length: int, size: int) -> Expression:
    """The matrix (size, length) that resizes one axis."""
    matrix, a = np.zeros((size, length)), _SHARPNESS
    for row in range(size):
        place = (row + 0.5) * length / size - 0.5
        for source in range(int(place // 1) - 1, int(place // 1) + 3):
            d = abs(place - source)
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
            matrix[row, min(max(source, 0), length - 1)] += near if d <= 1 else far
    return graph.current_graph().add_input(matrix.shape, matrix.ravel())


class PatchTransformer(PictureFamily, frozen=True, kw_only=True):
    hidden_size: Size = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Size = 12
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Chance = 0.0
    attention_probs_dropout_prob: Chance = 0.0
    layer_norm_eps: Positive = 1e-12
    image_size: Sides = 224
    patch_size: Sides = 16
    qkv_bias: bool = True

    fixed = PictureFamily.fixed | {"head_dim": None}

    def grid(self, size: Sides) -> Pair:
        """The rows and columns of patches in a picture of this size."""
        (height, width), (down, across) = _pair(size), _pair(self.patch_size)
        return height // down, width // across

    def positions_for(self, table: Expression, size: Pair) -> Expression:
        """The stored table (1 + patches, width), interpolated for pictures of another size."""
        (rows, columns), (new_rows, new_columns) = self.grid(self.image_size), self.grid(size)
        if (rows, columns) == (new_rows, new_columns):
            return table
        patches = _bicubic(rows, new_rows) @ graph.reshape(table[1:], (rows, -1))
        patches = _bicubic(columns, new_columns) @ graph.reshape(patches, (new_rows, columns, -1))
        return graph.concat([table[:1], graph.reshape(patches, (-1, self.hidden_size))])

    def hidden(self, model: Block, pictures: Expression, first_only: bool) -> Expression:
        """(1 + patches, width), or only the class token's row."""
        body, last = model / self.prefix, self.num_hidden_layers - 1
        first_only &= model.scope._call.recorded is None  # a layer's values are shown whole
        x = body.layer("embeddings", "patches", partial(self._embeddings, pictures))
        for i in range(self.num_hidden_layers):
            layer = partial(self._layer, x, first_only and i == last)
            x = body.layer(f"encoder.layer.{i}", "transformer", layer)
        return body.layer_norm("layernorm", x, self.layer_norm_eps)

    def _embeddings(self, pictures: Expression, block: Block) -> Expression:
        width, patch = self.hidden_size, _pair(self.patch_size)
        name, (_, height, breadth) = "patch_embeddings.projection", pictures.dim.shape
        if height < patch[0] or breadth < patch[1]:
            raise ValueError(f"a picture is smaller than one patch of {patch}. Raise data.resize")
        patches = block.convolution(name, pictures, width, patch, patch, bias=True)
        first = block.tensor("cls_token", (1, 1, width))[0]
        x = graph.concat([first, graph.reshape(patches, (width, -1)).T])
        rows, columns = self.grid(self.image_size)
        table = block.tensor("position_embeddings", (1, 1 + rows * columns, width))[0]
        x += self.positions_for(table, (height, breadth))
        return block.dropout(x, self.hidden_dropout_prob)

    def _layer(self, x: Expression, first_only: bool, block: Block) -> Expression:
        raise NotImplementedError

    def _attention(self, block: Block, x: Expression, first_only: bool) -> Expression:
        own, width = block / "attention.attention", self.hidden_size
        inputs = {"query": x[:1] if first_only else x, "key": x, "value": x}
        qkv = [own.linear(name, given, width, self.qkv_bias) for name, given in inputs.items()]
        dropout = own.scope.child(own.path).attention_dropout(self.attention_probs_dropout_prob)
        mixed = graph.attention(qkv, self.num_attention_heads, causal=False, dropout=dropout)
        return block.linear("attention.output.dense", mixed, width)
