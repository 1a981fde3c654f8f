"""The updaters of a job file: named state and one fused pass, with PyTorch's formulas."""

import math
from typing import Annotated

from msgspec import Meta, Struct

from singa_py.kernels import update
from singa_py.kernels.scalars import power
from singa_py.optim.schedules import AnySchedule, Constant

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Epsilon = Annotated[float, Meta(ge=1e-37)]  # float32 holds no less
Decay = Annotated[float, Meta(ge=0, lt=1)]


class Updater(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = None
    schedule: AnySchedule = Constant()

    def __post_init__(self) -> None:
        if getattr(self.schedule, "min_lr", 0) > self.lr:
            raise ValueError("schedule.min_lr is above lr, so the rate would rise. Lower it.")

    @property
    def rule(self) -> update.Rule:
        raise NotImplementedError

    def coefficients(self, count: int) -> tuple[float, ...]:
        """What the rule takes after the rate, for update number `count`, from 1."""
        raise NotImplementedError

    def clip_factor(self, norm: float) -> float:
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))


class Sgd(Updater, tag="sgd", frozen=True, kw_only=True):
    momentum: Decay = 0.0

    @property
    def rule(self) -> update.Rule:
        return update.momentum if self.momentum else update.sgd

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.momentum,)


class Nesterov(Sgd, tag="nesterov", frozen=True, kw_only=True):
    momentum: Decay = 0.9

    @property
    def rule(self) -> update.Rule:
        return update.nesterov


class Adagrad(Updater, tag="adagrad", frozen=True, kw_only=True):
    lr: NonNegative = 1e-2
    eps: Epsilon = 1e-10

    @property
    def rule(self) -> update.Rule:
        return update.adagrad

    def coefficients(self, count: int) -> tuple[float, ...]:
        return (self.eps,)


class Rmsprop(Updater, tag="rmsprop", frozen=True, kw_only=True):
    lr: NonNegative = 1e-2
    alpha: Decay = 0.99
    eps: Epsilon = 1e-8
    momentum: Decay = 0.0

    @property
    def rule(self) -> update.Rule:
        return update.rmsprop

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.alpha, self.eps, self.momentum


class Adadelta(Updater, tag="adadelta", frozen=True, kw_only=True):
    lr: NonNegative = 1.0
    rho: Decay = 0.9
    eps: Epsilon = 1e-6

    @property
    def rule(self) -> update.Rule:
        return update.adadelta

    def coefficients(self, count: int) -> tuple[float, ...]:
        return self.rho, self.eps


class Adam(Updater, tag="adam", frozen=True, kw_only=True):
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Epsilon = 1e-8

    @property
    def rule(self) -> update.Rule:
        return update.adam

    def coefficients(self, count: int) -> tuple[float, ...]:
        first, second = (1 - power(beta, count) for beta in self.betas)
        return *self.betas, self.eps, first, 1 / math.sqrt(second)


class AdamW(Adam, tag="adamw", frozen=True, kw_only=True):
    weight_decay: NonNegative = 0.01

    @property
    def rule(self) -> update.Rule:
        return update.adamw


class Adamax(Adam, tag="adamax", frozen=True, kw_only=True):
    lr: NonNegative = 2e-3

    @property
    def rule(self) -> update.Rule:
        return update.adamax


AnyUpdater = Sgd | Nesterov | Adam | AdamW | Adamax | Adagrad | Rmsprop | Adadelta
