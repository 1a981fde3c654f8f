"""The learning rate as a pure function of the step."""

from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.scalars import cos_pi


class Schedule(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    def rate(self, lr: float, step: int, steps: int) -> float:
        """The rate of `step`, counted from 0, in a run of `steps`."""
        raise NotImplementedError


class Constant(Schedule, tag="constant", frozen=True):
    def rate(self, lr: float, step: int, steps: int) -> float:
        return lr


class Cosine(Schedule, tag="cosine", frozen=True):
    """Half a cosine from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Annotated[float, Meta(ge=0)] = 0.0

    def rate(self, lr: float, step: int, steps: int) -> float:
        return self.min_lr + (lr - self.min_lr) * (1 + cos_pi(step / steps)) / 2


AnySchedule = Constant | Cosine
