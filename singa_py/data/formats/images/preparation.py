"""How a pretrained model wants its pictures: their size, filter, crop, mean and deviation."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from singa_py.data.normalize import Scaling
from singa_py.hub import Repository
from singa_py.kernels.nn.pictures import Filter

_FILE = "preprocessor_config.json"
_FILTERS: dict[object, Filter] = {
    2: "bilinear",
    3: "bicubic",
    "bilinear": "bilinear",
    "bicubic": "bicubic",
}
_LEAST_UNCROPPED = 384  # from this side on, ConvNeXt's processor stretches and does not crop
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2, "size": {"height": 224, "width": 224}},
    "ConvNext": {"resample": 3, "size": 384, "crop_pct": 224 / 256},
    "Bit": {
        "resample": 3,
        "size": 224,
        "crop_size": 224,
        "do_center_crop": True,
        "image_mean": [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.26862954, 0.26130258, 0.27577711],
    },
}
"""The image processors of transformers that are implemented, with what their files may omit."""
_USUAL_PROCESSORS = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}


class Resizing(Struct, frozen=True):
    """A picture is resized, and then the model's shape is cut from its middle."""

    filter: Filter
    size: int | tuple[int, int]
    """The length of the shorter side, or else the height and the width."""

    def size_for(self, height: int, width: int) -> tuple[int, int]:
        if not isinstance(self.size, int):
            return self.size
        longer = int(self.size * max(height, width) / min(height, width))
        return (longer, self.size) if width <= height else (self.size, longer)


class Preparation(NamedTuple):
    resizing: Resizing
    shape: tuple[int, int]
    scaling: Scaling


def preparation_of(repository: Repository, resize: int | tuple[int, ...] | None) -> Preparation:
    """`resize` replaces the model's own size, and then nothing is cropped."""
    try:
        timm = repository.json("config.json").get("pretrained_cfg")
        own = _of_timm(timm) if timm and _FILE not in repository.texts else _of_file(repository)
    except (KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        raise repository.error(
            f"its settings for pictures have a value that is absent or not implemented: {error}. "
            f"Correct {_FILE}, in a copy."
        ) from None
    if resize:
        return Preparation(Resizing(own.resizing.filter, _pair(resize)), _pair(resize), own.scaling)
    if min(own.shape) < 1 or np.less(own.resizing.size, own.shape).any():
        raise repository.error("it crops more than its size for pictures. Set data.resize.")
    return own


def _of_timm(settings: dict[str, Any]) -> Preparation:
    shape = _pair(settings["input_size"][1:])
    height, width = (int(side / settings.get("crop_pct", 0.875)) for side in shape)
    if (mode := settings.get("crop_mode", "center")) not in ("center", "squash"):
        raise ValueError(f"crop_mode is {mode!r}")
    size = max(height, width) if mode == "center" else (height, width)
    resizing = Resizing(_FILTERS[settings.get("interpolation", "bicubic")], size)
    return Preparation(resizing, shape, _scaling(settings["mean"], settings["std"], 255))


def _of_file(repository: Repository) -> Preparation:
    if not (stated := repository.json(_FILE)):
        raise repository.error(
            f"it has no {_FILE}, which says how its pictures are scaled. Save its image processor "
            "there, with transformers."
        )
    name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    name = name or _USUAL_PROCESSORS[repository.json("config.json")["model_type"]]
    kind = name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    settings = {"image_mean": 0.5, "image_std": 0.5, "rescale_factor": 1 / 255} | _PROCESSORS[kind]
    settings |= {key: value for key, value in stated.items() if value is not None}

    size = settings["size"]
    if isinstance(size, dict) and size.get("longest_edge"):
        raise ValueError("size has longest_edge")
    if isinstance(size, dict) and size.get("shortest_edge"):
        size = int(size["shortest_edge"])
    elif kind == "ViT" or not isinstance(size, int):
        size = _pair(size)
    shape = _pair(settings["crop_size"] if settings.get("do_center_crop") else size)
    if kind == "ConvNext" and isinstance(size, int):
        size = int(size / settings["crop_pct"]) if size < _LEAST_UNCROPPED else (size, size)

    unit = 1 / settings["rescale_factor"] if settings.get("do_rescale", True) else 1
    moments = settings["image_mean"], settings["image_std"]
    mean, std = moments if settings.get("do_normalize", True) else (0, 1)
    resizing = Resizing(_FILTERS[settings["resample"]], size)
    return Preparation(resizing, shape, _scaling(mean, std, unit))


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size["height"], size["width"]
    height, width = (size, size) if isinstance(size, int) else size
    return int(height), int(width)


def _scaling(mean: Any, std: Any, unit: float) -> Scaling:
    shift, scale = np.broadcast_arrays(
        *(np.array(x, np.float64, ndmin=1) * unit for x in (mean, std))
    )
    return Scaling(shift.astype(np.float32), scale.astype(np.float32))
