"""The learning rate as a pure function of the step."""

from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.scalars import cos_pi, power

Rate = Annotated[float, Meta(ge=0)]
Factor = Annotated[float, Meta(gt=0, le=1)]


class Schedule(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    warmup: Annotated[int, Meta(ge=0)] = 0
    """Steps over which the rate rises evenly to `lr`. The schedule proper takes the rest."""

    def rate(self, lr: float, step: int, steps: int) -> float:
        """The rate of `step`, counted from 0, in a run of `steps`."""
        if step < self.warmup:
            return lr * (step + 1) / self.warmup
        return self._decayed(lr, step - self.warmup, steps - self.warmup)

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        raise NotImplementedError


class Constant(Schedule, tag="constant", frozen=True):
    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr


class Cosine(Schedule, tag="cosine", frozen=True):
    """Half a cosine from `lr` down to `min_lr`, which the step after the last would reach."""

    min_lr: Rate = 0.0

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return self.min_lr + (lr - self.min_lr) * (1 + cos_pi(step / steps)) / 2


class Linear(Schedule, tag="linear", frozen=True):
    """Likewise, along a straight line."""

    min_lr: Rate = 0.0

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr + (self.min_lr - lr) * step / steps


class Step(Schedule, tag="step", frozen=True):
    step_size: Annotated[int, Meta(ge=1)]
    gamma: Factor = 0.1

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * power(self.gamma, step // self.step_size)


class Exponential(Schedule, tag="exponential", frozen=True):
    gamma: Factor

    def _decayed(self, lr: float, step: int, steps: int) -> float:
        return lr * power(self.gamma, step)


AnySchedule = Constant | Cosine | Linear | Step | Exponential
