"""The updaters of a job file: named state and one fused pass, with PyTorch's formulas."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels import update
from singa_py.kernels.scalars import power
from singa_py.optim.schedules import AnySchedule, Constant

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Rate = Annotated[NonNegative, Meta(description="The learning rate.")]
# float32 holds no less.
Epsilon = Annotated[float, Meta(ge=1e-37, description="Keeps the divisor above 0.")]
Decay = Annotated[float, Meta(ge=0, lt=1)]
Momentum = Annotated[Decay, Meta(description="The share of the velocity that a step keeps.")]


class Updater(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    lr: Rate = 1e-3
    weight_decay: Annotated[
        NonNegative, Meta(description="This multiple of each weight is added to its gradient.")
    ] = 0.0
    clip_norm: Annotated[
        Positive | None,
        Meta(description="The gradient, over all parameters, is scaled down to at most this norm."),
    ] = None
    schedule: Annotated[AnySchedule, Meta(description="Sets the rate of each step.")] = Constant()

    def __post_init__(self) -> None:
        if getattr(self.schedule, "min_lr", 0) > self.lr:
            raise ValueError("schedule.min_lr is above lr, so the rate would rise. Lower it.")

    @property
    def rule(self) -> update.Rule:
        raise NotImplementedError

    def coefficients(self, count: int) -> tuple[float, ...]:
        """What the rule takes after the rate, for update number `count`, from 1."""
        raise NotImplementedError

    def numbers(self, clip: float, rate: float, count: int) -> tuple[float, ...]:
        """All that the rule reads; see `update.NUMBERS`."""
        first = clip, self.weight_decay, rate, *self.coefficients(count)
        return first + (0.0,) * (update.NUMBERS - len(first))

    def clip_factor(self, norm: float) -> float:
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))


class Sgd(Updater, tag="sgd", frozen=True, kw_only=True):
    """Stochastic gradient descent."""

    momentum: Momentum = 0.0

    @property
    def rule(self) -> update.Rule:
        return update.momentum if self.momentum else update.sgd

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.momentum,)


class Nesterov(Sgd, tag="nesterov", frozen=True, kw_only=True):
    """Stochastic gradient descent with Nesterov's momentum."""

    momentum: Momentum = 0.9

    @property
    def rule(self) -> update.Rule:
        return update.nesterov


class Adagrad(Updater, tag="adagrad", frozen=True, kw_only=True):
    """Divides by the root of the sum of squared gradients."""

    lr: Rate = 1e-2
    eps: Epsilon = 1e-10

    @property
    def rule(self) -> update.Rule:
        return update.adagrad

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.eps,)


class Rmsprop(Updater, tag="rmsprop", frozen=True, kw_only=True):
    """Divides by the root of a running mean of squared gradients."""

    lr: Rate = 1e-2
    alpha: Annotated[Decay, Meta(description="The decay of the running mean.")] = 0.99
    eps: Epsilon = 1e-8
    momentum: Momentum = 0.0

    @property
    def rule(self) -> update.Rule:
        return update.rmsprop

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


class Adam(Updater, tag="adam", frozen=True, kw_only=True):
    """A running mean of gradients, over the root of one of their squares."""

    betas: Annotated[
        tuple[Decay, Decay], Meta(description="The decays for the gradients and for their sizes.")
    ] = (0.9, 0.999)
    eps: Epsilon = 1e-8

    @property
    def rule(self) -> update.Rule:
        return update.adam

    def coefficients(self, count: int) -> tuple[float, ...]:
        first, second = (1 - power(beta, count) for beta in self.betas)
        return *self.betas, self.eps, first, 1 / math.sqrt(second)


class AdamW(Adam, tag="adamw", frozen=True, kw_only=True):
    """Adam, with the weight decay kept out of the gradient."""

    weight_decay: Annotated[
        NonNegative, Meta(description="Each step shrinks the weights by this times the rate.")
    ] = 0.01

    @property
    def rule(self) -> update.Rule:
        return update.adamw


class Adamax(Adam, tag="adamax", frozen=True, kw_only=True):
    """Adam, with a decaying maximum of the gradients' sizes as the divisor."""

    lr: Rate = 2e-3

    @property
    def rule(self) -> update.Rule:
        return update.adamax


AnyUpdater = Sgd | Nesterov | Adam | AdamW | Adamax | Adagrad | Rmsprop | Adadelta
