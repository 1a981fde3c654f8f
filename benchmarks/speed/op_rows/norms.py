"""Normalisation within an example, at the sizes of a transformer and of a ResNet."""

from torch.nn import functional

from benchmarks.speed.op_rows import Each, Row, Weight
from singa_py import graph


def _group_norm(channels: int, side: int) -> Row:
    return Row(
        f"group_norm, {channels} x {side} x {side}",
        [Each(16, channels, side, side), Weight(channels), Weight(channels)],
        lambda x, weight, bias: graph.group_norm(x, 32, weight, bias),
        lambda x, weight, bias: functional.group_norm(x, 32, weight, bias),
    )


ROWS = [
    Row(
        "layer_norm",
        [Each(8, 128, 768), Weight(768), Weight(768)],
        graph.layer_norm,
        lambda x, weight, bias: functional.layer_norm(x, [768], weight, bias),
    ),
    Row(
        "rms_norm",
        [Each(8, 128, 768), Weight(768)],
        graph.rms_norm,
        lambda x, weight: functional.rms_norm(x, [768], weight),
    ),
    _group_norm(64, 56),
    _group_norm(256, 14),
    _group_norm(512, 7),
    Row("instance_norm", [Each(4, 128, 64, 64)], graph.instance_norm, functional.instance_norm),
]
