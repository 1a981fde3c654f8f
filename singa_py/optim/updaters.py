"""The updaters (optimizers) of a job file. Each selects a kernel; the defaults are PyTorch's."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.lang.scalars import power
from singa_py.kernels.nn import update
from singa_py.optim.schedules import AnySchedule, Constant

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Rate = Annotated[NonNegative, Meta(description="The learning rate.")]
# A smaller eps would underflow in float32.
Epsilon = Annotated[float, Meta(ge=1e-37, description="Keeps the divisor above 0.")]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Momentum = Annotated[Decay, Meta(description="The fraction of the velocity that a step keeps.")]
InRoot = Annotated[bool, Meta(description="Adds `eps` under the square root, not after it.")]


class Updater(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    lr: Rate = 1e-3
    weight_decay: NonNegative = 0.0
    """This multiple of each weight is added to its gradient."""
    clip_norm: Positive | None = None
    """The gradient, over all parameters, is scaled down to at most this norm."""
    clip_value: tuple[float, float] | None = None
    """`[low, high]` for each element of the batch's gradient, before a tensor's `gradient_scale`
    and the weight decay. Not together with `clip_norm`."""
    schedule: AnySchedule = Constant()
    """Sets the rate of each step."""

    def __post_init__(self) -> None:
        schedule = self.schedule
        if getattr(schedule, "min_lr", 0) > self.lr and not getattr(schedule, "span", None):
            raise ValueError("schedule.min_lr is above lr, so the rate would rise. Lower it.")
        if self.clip_value and self.clip_norm:
            raise ValueError("clip_value and clip_norm do not go together. Keep one.")
        if self.clip_value and self.clip_value[0] >= self.clip_value[1]:
            raise ValueError("clip_value must rise. Give it as [low, high].")

    @property
    def rule(self) -> update.Rule:
        raise NotImplementedError

    def coefficients(self, count: int) -> tuple[float, ...]:
        """The kernel's arguments after the rate, for update number `count`, counted from 1."""
        raise NotImplementedError

    def numbers(self, clip: float, rate: float, count: int) -> tuple[float, ...]:
        """All of the kernel's scalar arguments, laid out as `update.NUMBERS` describes."""
        first = clip, self.weight_decay, rate, *self.coefficients(count)
        padding = (0.0,) * (update.NUMBERS - 2 - len(first))
        return *first, *padding, *(self.clip_value or (0.0, 0.0))

    def clip_factor(self, norm: float) -> float:
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))


class Sgd(Updater, tag="sgd", frozen=True, kw_only=True):
    """Stochastic gradient descent."""

    momentum: Momentum = 0.0
    rate_in_momentum: bool = False
    """Multiplies each gradient by its step's rate before adding it to the velocity, so a new rate
    takes effect gradually."""

    @property
    def rule(self) -> update.Rule:
        if not self.momentum:
            return update.sgd
        return update.momentum_of_moves if self.rate_in_momentum else update.momentum

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.momentum,)


class Nesterov(Sgd, tag="nesterov", frozen=True, kw_only=True):
    """Stochastic gradient descent with Nesterov's momentum."""

    momentum: Momentum = 0.9

    @property
    def rule(self) -> update.Rule:
        return update.nesterov_of_moves if self.rate_in_momentum else update.nesterov


class Adagrad(Updater, tag="adagrad", frozen=True, kw_only=True):
    """Divides by the root of the sum of squared gradients."""

    lr: Rate = 1e-2
    eps: Epsilon = 1e-10
    eps_in_root: InRoot = False

    @property
    def rule(self) -> update.Rule:
        return update.adagrad_in_root if self.eps_in_root else update.adagrad

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.eps,)


class Rmsprop(Updater, tag="rmsprop", frozen=True, kw_only=True):
    """Divides by the root of a running mean of squared gradients."""

    lr: Rate = 1e-2
    alpha: Decay = 0.99
    """The decay of the running mean."""
    eps: Epsilon = 1e-8
    momentum: Momentum = 0.0
    eps_in_root: InRoot = False

    @property
    def rule(self) -> update.Rule:
        return update.rmsprop_in_root if self.eps_in_root else update.rmsprop

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.alpha, self.eps, self.momentum


class Adadelta(Updater, tag="adadelta", frozen=True, kw_only=True):
    """Scales by running means of squared updates and squared gradients."""

    lr: Rate = 1.0
    rho: Decay = 0.9
    """The decay of the running means."""
    eps: Epsilon = 1e-6

    @property
    def rule(self) -> update.Rule:
        return update.adadelta

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.rho, self.eps


class _Moments(Updater, frozen=True, kw_only=True):
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """The decay rates of the first and second moment estimates."""
    eps: Epsilon = 1e-8
    bias_correction: bool = True
    """Whether to correct the moment estimates for starting at 0."""

    def coefficients(self, count: int) -> tuple[float, ...]:
        first, second = (1 - power(b, count) if self.bias_correction else 1.0 for b in self.betas)
        return *self.betas, self.eps, first, 1 / math.sqrt(second)


class Adam(_Moments, tag="adam", frozen=True, kw_only=True):
    """Divides a running mean of gradients by the root of a running mean of their squares."""

    eps_in_root: InRoot = False

    @property
    def rule(self) -> update.Rule:
        return update.adam_in_root if self.eps_in_root else update.adam


class AdamW(Adam, tag="adamw", frozen=True, kw_only=True):
    """Adam, with the weight decay kept out of the gradient."""

    weight_decay: NonNegative = 0.01
    """Each step shrinks the weights by this times the rate."""

    @property
    def rule(self) -> update.Rule:
        return update.adamw_in_root if self.eps_in_root else update.adamw


class Adamax(_Moments, tag="adamax", frozen=True, kw_only=True):
    """Adam, with a decaying maximum of the gradients' magnitudes as the divisor."""

    lr: Rate = 2e-3
    eps_after_max: bool = False
    """Adds `eps` to the maximum, not to the gradient's magnitude."""

    @property
    def rule(self) -> update.Rule:
        return update.adamax_after_max if self.eps_after_max else update.adamax


AnyUpdater = Sgd | Nesterov | Adam | AdamW | Adamax | Adagrad | Rmsprop | Adadelta
