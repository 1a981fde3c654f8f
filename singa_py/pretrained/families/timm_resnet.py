"""timm's files of a ResNet, read under transformers' settings and names."""

import re
from typing import Any

from singa_py.hub import CONFIG, Repository
from singa_py.pretrained.families.resnet import ResNet

_ARCHITECTURES = {
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet26": ("bottleneck", [2, 2, 2, 2]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
    "resnet101": ("bottleneck", [3, 4, 23, 3]),
    "resnet152": ("bottleneck", [3, 8, 36, 3]),
}
_KINDS = {"conv": "convolution", "bn": "normalization", "0": "convolution", "1": "normalization"}


def is_from_timm(config: dict[str, Any]) -> bool:
    return "architecture" in config and config.get("model_type", "timm_wrapper") == "timm_wrapper"


def translated(repository: Repository) -> dict[str, Any]:
    config = repository.json(CONFIG)
    if (name := str(config["architecture"])) not in _ARCHITECTURES:
        raise repository.error(
            f"is timm's {name!r}, which singa-py does not have. Of timm's models, choose one of "
            f"these: {', '.join(_ARCHITECTURES)}."
        )
    for key, implemented in {"model_args": {}, "global_pool": "avg"}.items():
        if config.get(key) not in (None, implemented):
            raise repository.error(
                f"sets {key} = {config[key]!r} in {CONFIG}, which singa-py does not implement. "
                "Choose another model."
            )
    layer_type, depths = _ARCHITECTURES[name]
    width, labels = 64 if layer_type == "basic" else 256, config.get("label_names")
    return {
        "model_type": "resnet",
        "layer_type": layer_type,
        "depths": depths,
        "hidden_sizes": [width, 2 * width, 4 * width, 8 * width],
        "id2label": {str(i): x for i, x in enumerate(labels)} if isinstance(labels, list) else None,
    }


class TimmResNet(ResNet, frozen=True, kw_only=True):
    def own_name(self, stored: str) -> str:
        layer, _, tensor = stored.removeprefix("timm_model.").rpartition(".")
        if layer == "fc":
            return f"classifier.1.{tensor}"
        if layer in ("conv1", "bn1"):
            return f"resnet.embedder.embedder.{_KINDS[layer[:-1]]}.{tensor}"
        found = re.fullmatch(r"layer(\d)\.(\d+)\.(?:(conv|bn)(\d)|downsample\.([01]))", layer)
        if not found:
            return f"resnet.{stored}"
        stage, number, kind, step, in_shortcut = found.groups()
        part = f"layer.{int(step) - 1}" if kind else "shortcut"
        path = f"resnet.encoder.stages.{int(stage) - 1}.layers.{number}.{part}"
        return f"{path}.{_KINDS[kind or in_shortcut]}.{tensor}"
