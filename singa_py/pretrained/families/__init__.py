"""The architectures that can be loaded. `family_of` picks one by a model's config.json."""

import json
import re
from typing import Any

import msgspec

from singa_py.hub import CONFIG, Repository
from singa_py.pretrained.families import timm_resnet
from singa_py.pretrained.families.bert import Bert
from singa_py.pretrained.families.dinov2 import Dinov2
from singa_py.pretrained.families.distilbert import DistilBert
from singa_py.pretrained.families.family import PictureFamily, TextFamily
from singa_py.pretrained.families.gpt2 import Gpt2
from singa_py.pretrained.families.llama import Llama
from singa_py.pretrained.families.qwen2 import Qwen2
from singa_py.pretrained.families.resnet import ResNet
from singa_py.pretrained.families.roberta import Roberta, XlmRoberta
from singa_py.pretrained.families.vit import Vit

AnyFamily = TextFamily | PictureFamily
FAMILIES: dict[str, type[AnyFamily]] = {
    "bert": Bert,
    "distilbert": DistilBert,
    "roberta": Roberta,
    "xlm-roberta": XlmRoberta,
    "gpt2": Gpt2,
    "llama": Llama,
    "qwen2": Qwen2,
    "resnet": ResNet,
    "vit": Vit,
    "dinov2": Dinov2,
}
"""By the config's `model_type`."""


def config_of(repository: Repository) -> dict[str, Any]:
    """The model's config.json as transformers would have written it."""
    config: dict[str, Any] = repository.json(CONFIG)
    return timm_resnet.translated(repository) if timm_resnet.is_from_timm(config) else config


def family_of(repository: Repository) -> AnyFamily:
    """Raises JobError for a family or a setting that is not implemented."""
    config = config_of(repository)
    if (family := FAMILIES.get(str(config.get("model_type")))) is None:
        raise repository.error(
            f"has the model_type {config.get('model_type')!r}, which singa-py does not have. "
            f"Choose a model of one of these families: {', '.join(FAMILIES)}."
        )
    if timm_resnet.is_from_timm(repository.json(CONFIG)):
        family = timm_resnet.TimmResNet

    def refusal(key: str, reason: str = "") -> Exception:
        return repository.error(
            f"sets {key} = {json.dumps(config.get(key))[:200]} in {CONFIG}, which singa-py does "
            f"not implement{reason}. Choose another model."
        )

    for key, implemented in family.fixed.items():
        if config.get(key) not in (None, implemented):
            raise refusal(key)
    settings = config | {key: config[x] for x, key in family.aliases.items() if x in config}
    try:
        return msgspec.convert(settings, family, str_keys=True)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        if not place:
            raise repository.error(f"has a {CONFIG} that cannot be used: {reason}.") from None
        raise refusal(re.split(r"\W", place)[0], f" ({reason})") from None
