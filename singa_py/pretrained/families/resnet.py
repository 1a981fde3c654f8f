"""ResNet."""

from functools import partial
from typing import Annotated, Literal

from msgspec import Meta

from singa_py import graph
from singa_py.graph import Expression
from singa_py.pretrained.blocks import Activation, Block, activate
from singa_py.pretrained.families.family import Depth, PictureFamily, Size


class ResNet(PictureFamily, frozen=True, kw_only=True):
    embedding_size: Size = 64
    hidden_sizes: Annotated[tuple[Size, ...], Meta(min_length=1)] = (256, 512, 1024, 2048)
    depths: Annotated[tuple[Depth, ...], Meta(min_length=1)] = (3, 4, 6, 3)
    layer_type: Literal["basic", "bottleneck"] = "bottleneck"
    hidden_act: Activation = "relu"
    downsample_in_first_stage: bool = False
    downsample_in_bottleneck: bool = False
    initializer_range: float | None = None

    class_name = "ResNet"
    prefix = "resnet"
    head = ("classifier.1",)
    lora_targets = ("convolution",)

    def classify(self, model: Block, pictures: Expression, units: int) -> Expression:
        body = model / self.prefix
        x = body.layer("embedder", "stem", partial(self._stem, pictures))
        for stage, (channels, depth) in enumerate(zip(self.hidden_sizes, self.depths, strict=True)):
            for i in range(depth):
                shrinks = i == 0 and (stage > 0 or self.downsample_in_first_stage)
                layer = partial(self._layer, x, channels, 2 if shrinks else 1)
                x = body.layer(f"encoder.stages.{stage}.layers.{i}", "residual", layer)
        pooled = graph.reshape(graph.adaptive_avg_pool2d(x, 1), x.dim.shape[:1])
        return model.linear("classifier.1", pooled, units)

    def _stem(self, x: Expression, block: Block) -> Expression:
        x = activate(self.hidden_act, _convolved(block / "embedder", x, self.embedding_size, 7, 2))
        return graph.max_pool2d(x, 3, 2, 1)

    def _layer(self, x: Expression, channels: int, stride: int, block: Block) -> Expression:
        if self.layer_type == "basic":
            steps = [(channels, 3, stride), (channels, 3, 1)]
        else:
            first, second = (stride, 1) if self.downsample_in_bottleneck else (1, stride)
            steps = [(channels // 4, 1, first), (channels // 4, 3, second), (channels, 1, 1)]
        y = x
        for i, step in enumerate(steps):
            # Within a layer, transformers has relu whatever `hidden_act` says.
            y = _convolved(block / f"layer.{i}", graph.relu(y) if i else y, *step)
        if stride != 1 or x.dim.shape[0] != channels:
            x = _convolved(block / "shortcut", x, channels, 1, stride)
        return activate(self.hidden_act, y + x)


def _convolved(block: Block, x: Expression, channels: int, kernel: int, stride: int) -> Expression:
    x = block.convolution("convolution", x, channels, (kernel, kernel), stride, kernel // 2)
    return block.batch_norm("normalization", x)
