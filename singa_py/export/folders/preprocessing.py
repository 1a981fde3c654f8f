"""The files that make other libraries prepare texts and pictures as the run did."""

from typing import Any

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.errors import JobError
from singa_py.export.folders.tuned import Tuned
from singa_py.pretrained.families.family import TextFamily

Files = dict[str, Any]
"""By its name, each file's text, or else its JSON."""
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.txt", "vocab.json", "merges.txt", "chat_template.jinja"),
)
_GENERATION = "generation_config.json"
_RESAMPLING = {"bilinear": 2, "bicubic": 3}  # Pillow's numbers


def preprocessing_files(tuned: Tuned, config: dict[str, Any]) -> Files:
    """Also gives `config` the id of padding, if it needs one."""
    if tuned.family.reads == "pictures":
        return {"preprocessor_config.json": _image_processor(tuned)}
    repository, is_generator = tuned.repository, tuned.task == "generate"
    names = (*_TOKENIZER_FILES, _GENERATION) if is_generator else _TOKENIZER_FILES
    files: Files = {name: repository.texts[name] for name in names if name in repository.texts}
    if is_generator:
        return files | _generation_file(tuned, config)
    if not files:
        return files
    settings = repository.json("tokenizer_config.json")
    settings.pop("auto_map", None)
    settings["model_max_length"] = most_tokens(tuned)
    if not tuned.family.head_has_bias and "tokenizer.json" in files:
        _agree_on_padding(tuned, config, settings)
    return files | {"tokenizer_config.json": settings}


def _generation_file(tuned: Tuned, config: dict[str, Any]) -> Files:
    """transformers must stop at the end token that the run taught, which a config may not name."""
    encoding = tuned.trained.description.encoding
    if not isinstance(encoding, TokenEncoding):
        return {}
    # Without that file, transformers takes these keys from the model's config.
    keys = ("bos_token_id", "pad_token_id")
    settings = tuned.repository.json(_GENERATION) or {x: config[x] for x in keys if x in config}
    ends = encoding.task.end_ids(encoding.tokenizer)
    return {_GENERATION: settings | {"eos_token_id": ends if ends[1:] else ends[0]}}


def most_tokens(tuned: Tuned) -> int:
    """Where the run cut its texts."""
    assert isinstance(tuned.family, TextFamily)
    encoding = tuned.trained.description.encoding
    return encoding.max_tokens if isinstance(encoding, TokenEncoding) else tuned.family.most_tokens


def _agree_on_padding(tuned: Tuned, config: dict[str, Any], settings: dict[str, Any]) -> None:
    """In a batch, transformers finds a decoder's last token by the id of padding.

    Many decoders have none, or have it in their tokenizer alone. The end token then serves.
    """
    stated = tuned.repository.json("special_tokens_map.json") | settings
    added = tuned.repository.json("tokenizer.json").get("added_tokens", [])
    ids = {token["content"]: token["id"] for token in added}
    named = [stated.get(key) for key in ("pad_token", "eos_token")]
    named = [x.get("content") if isinstance(x, dict) else x for x in named]
    named += [token for token, number in ids.items() if number == config.get("eos_token_id")]
    if token := next((token for token in named if token in ids), None):
        settings["pad_token"], config["pad_token_id"] = token, ids[token]
        settings["padding_side"] = "right"  # so that positions start at 0, as they do alone


def _image_processor(tuned: Tuned) -> dict[str, Any]:
    description = tuned.trained.description
    form, scaling = description.columns[INPUT], description.scaling
    channels, height, width = form.shape
    if scaling is None or scaling.crop_to or scaling.soft_clip or len(scaling.shift) > channels:
        raise JobError(
            f"The run in {tuned.trained.folder} scales or crops its pictures in a way that "
            "transformers' image processors do not. Export it as ONNX."
        )
    unit = 255 if form.dtype == "uint8" else 1
    mean, std = (
        [float(f"{x / unit:.7g}") for x in np.broadcast_to(values, channels)]
        for values in (scaling.shift, scaling.scale)
    )
    resizing = getattr(description.encoding, "resizing", None)  # arrays were never resized
    shape = {"height": height, "width": width}
    settings = {
        "image_processor_type": "ViTImageProcessor",
        "do_convert_rgb": channels == 3,
        "do_resize": True,
        "size": shape,
        "resample": _RESAMPLING[resizing.filter if resizing else "bilinear"],
        "do_rescale": unit != 1,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": mean,
        "image_std": std,
    }
    if resizing is None or resizing.size == (height, width):
        return settings
    size = resizing.size
    return settings | {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": size}
        if isinstance(size, int)
        else dict(zip(shape, size, strict=True)),
        "do_center_crop": True,
        "crop_size": shape,
    }
