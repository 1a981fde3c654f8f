"""The updaters of a job file: named state and one fused pass, by default PyTorch's."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels.lang.scalars import power
from singa_py.kernels.nn import update
from singa_py.optim.schedules import AnySchedule, Constant

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Rate = Annotated[NonNegative, Meta(description="The learning rate.")]
# float32 holds no less.
Epsilon = Annotated[float, Meta(ge=1e-37, description="Keeps the divisor above 0.")]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Momentum = Annotated[Decay, Meta(description="The share of the velocity that a step keeps.")]
InRoot = Annotated[bool, Meta(description="Adds `eps` under the square root, not after it.")]


class Updater(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    lr: Rate = 1e-3
    weight_decay: Annotated[
        NonNegative, Meta(description="This multiple of each weight is added to its gradient.")
    ] = 0.0
    clip_norm: Annotated[
        Positive | None,
        Meta(description="The gradient, over all parameters, is scaled down to at most this norm."),
    ] = None
    clip_value: Annotated[
        tuple[float, float] | None,
        Meta(
            description="`[low, high]` for each element of the batch's gradient, before a "
            "tensor's `gradient_scale` and the weight decay. Not together with `clip_norm`."
        ),
    ] = None
    schedule: Annotated[AnySchedule, Meta(description="Sets the rate of each step.")] = Constant()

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
        """What the rule takes after the rate, for update number `count`, from 1."""
        raise NotImplementedError

    def numbers(self, clip: float, rate: float, count: int) -> tuple[float, ...]:
        """All that the rule reads; see `update.NUMBERS`."""
        first = clip, self.weight_decay, rate, *self.coefficients(count)
        return first + (0.0,) * (update.NUMBERS - 2 - len(first)) + (self.clip_value or (0.0, 0.0))

    def clip_factor(self, norm: float) -> float:
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))


class Sgd(Updater, tag="sgd", frozen=True, kw_only=True):
    """Stochastic gradient descent."""

    momentum: Momentum = 0.0
    rate_in_momentum: Annotated[
        bool,
        Meta(
            description="The velocity gathers gradients times their own step's rate, so a new "
            "rate takes hold gradually."
        ),
    ] = False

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
    alpha: Annotated[Decay, Meta(description="The decay of the running mean.")] = 0.99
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
    rho: Annotated[Decay, Meta(description="The decay of the running means.")] = 0.9
    eps: Epsilon = 1e-6

    @property
    def rule(self) -> update.Rule:
        return update.adadelta

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.rho, self.eps


class _Moments(Updater, frozen=True, kw_only=True):
    betas: Annotated[
        tuple[Decay, Decay], Meta(description="The decays for the gradients and for their sizes.")
    ] = (0.9, 0.999)
    eps: Epsilon = 1e-8
    bias_correction: Annotated[
        bool, Meta(description="Whether to make up for the running means' start at 0.")
    ] = True

    def coefficients(self, count: int) -> tuple[float, ...]:
        first, second = (1 - power(b, count) if self.bias_correction else 1.0 for b in self.betas)
        return *self.betas, self.eps, first, 1 / math.sqrt(second)


class Adam(_Moments, tag="adam", frozen=True, kw_only=True):
    """A running mean of gradients, over the root of one of their squares."""

    eps_in_root: InRoot = False

    @property
    def rule(self) -> update.Rule:
        return update.adam_in_root if self.eps_in_root else update.adam


class AdamW(Adam, tag="adamw", frozen=True, kw_only=True):
    """Adam, with the weight decay kept out of the gradient."""

    weight_decay: Annotated[
        NonNegative, Meta(description="Each step shrinks the weights by this times the rate.")
    ] = 0.01

    @property
    def rule(self) -> update.Rule:
        return update.adamw_in_root if self.eps_in_root else update.adamw


class Adamax(_Moments, tag="adamax", frozen=True, kw_only=True):
    """Adam, with a decaying maximum of the gradients' sizes as the divisor."""

    lr: Rate = 2e-3
    eps_after_max: Annotated[
        bool, Meta(description="Adds `eps` to the maximum, not to the gradient's size.")
    ] = False

    @property
    def rule(self) -> update.Rule:
        return update.adamax_after_max if self.eps_after_max else update.adamax


AnyUpdater = Sgd | Nesterov | Adam | AdamW | Adamax | Adagrad | Rmsprop | Adadelta
