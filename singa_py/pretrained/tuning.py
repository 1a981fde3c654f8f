"""Which tensors of a pretrained model learn, and which of its layers get a LoRA adapter."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from singa_py.pretrained.settings import Lora

ADAPTER_PARTS = ("lora_A", "lora_B")


def layer_of(tensor: str) -> str:
    return tensor.rpartition(".")[0]


def is_adapter(tensor: str) -> bool:
    return layer_of(tensor).endswith(ADAPTER_PARTS)


class Tuning:
    """Answers as the model is built, and notes which patterns have found something."""

    def __init__(
        self,
        lora: Lora | None,
        targets: Sequence[str] | str,
        freeze: Sequence[str],
        fresh: Collection[str],
        head: Collection[str],
        spellings: Callable[[str], list[str]],
    ) -> None:
        """`fresh` and `head` are layers. `spellings` gives the ways in which users write a name."""
        self.lora, self.fresh = lora, fresh
        self._targets, self._freeze = targets, freeze
        self._head, self._spellings = head, spellings
        self._matched: set[str] = set()
        self.is_adapted: dict[str, bool] = {}
        """For each linear or convolutional layer, whether it has an adapter."""

    def is_frozen(self, tensor: str) -> bool:
        if self.lora:
            return layer_of(tensor) not in self.fresh and not is_adapter(tensor)
        names = self._spellings(tensor)
        found = [x for x in self._freeze if any(_has_parts(name, x) for name in names)]
        self._matched.update(found)
        return bool(found)

    def adapter_for(self, layer: str, is_linear: bool) -> Lora | None:
        found, targets, names = [], self._targets, self._spellings(layer)
        if self.lora and layer not in self.fresh and layer not in self._head:
            if targets == "all-linear":
                found = ["all-linear"] if is_linear else []
            elif isinstance(targets, str):
                found = [targets for name in names if re.fullmatch(targets, name)]
            else:
                found = [x for x in targets for name in names if f".{name}".endswith(f".{x}")]
        self._matched.update(found)
        self.is_adapted[layer] = bool(found)
        return self.lora if found else None

    @property
    def unmatched(self) -> list[str]:
        """The patterns of `model.freeze`, or else LoRA's targets, that have found nothing."""
        patterns = self._targets if self.lora else self._freeze
        patterns = [patterns] if isinstance(patterns, str) else patterns
        return [pattern for pattern in patterns if pattern not in self._matched]


def _has_parts(name: str, pattern: str) -> bool:
    """Whether the pattern matches some consecutive, whole parts of a dotted name."""
    return fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")
