"""The settings of rotary positions, which transformers 5 moved into `rope_parameters`."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from singa_py.kernels.nn.rotary import frequencies_for
from singa_py.pretrained.families.family import Positive, Size

Base = Annotated[float, Meta(gt=1)]
_Kind = Literal["default", "linear", "llama3"]


class Rope(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    rope_type: _Kind | None = None
    type: _Kind | None = None
    """The older name of `rope_type`."""
    rope_theta: Base | None = None
    partial_rotary_factor: Annotated[float, Meta(ge=1, le=1)] | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: Size | None = None

    def frequencies(self, base: float, size: int, positions: int) -> tuple[float, ...]:
        """Those of a head of `size`. `base` and `positions` are the config's own keys."""
        plain = frequencies_for(self.rope_theta or base, size)
        match self.rope_type or self.type:
            case "linear":
                return tuple(frequency / self.factor for frequency in plain)
            case "llama3":
                trained = self.original_max_position_embeddings or positions
                return tuple(self._stretched(frequency, trained) for frequency in plain)
        return plain

    def _stretched(self, frequency: float, trained: int) -> float:
        """Slow waves are slowed by `factor`, quick ones stay, and those between are blended."""
        turns = trained * frequency / (2 * math.pi)
        if turns <= self.low_freq_factor:
            return frequency / self.factor
        if turns >= self.high_freq_factor:
            return frequency
        share = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return (1 - share) * frequency / self.factor + share * frequency
