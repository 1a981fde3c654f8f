"""The updaters of a job file: named state and one fused pass, with PyTorch's formulas."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
from msgspec import Meta, Struct

from singa_py.kernels import update
from singa_py.kernels.program import Program
from singa_py.kernels.scalars import power
from singa_py.optim.schedules import AnySchedule, Constant

NonNegative = Annotated[float, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]
Decay = Annotated[float, Meta(ge=0, lt=1)]
_Pass = tuple[update.Rule, tuple[float, ...]]


class Updater(Struct, tag_field="type", frozen=True, kw_only=True, forbid_unknown_fields=True):
    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.0
    clip_norm: Positive | None = None
    schedule: AnySchedule = Constant()

    @property
    def state_names(self) -> tuple[str, ...]:
        """The arrays kept beside the weights. They start as zeros."""
        raise NotImplementedError

    def _pass(self, rate: float, count: int) -> _Pass:
        """The rule and its coefficients for update number `count`, from 1."""
        raise NotImplementedError

    def clip_factor(self, norm: float) -> float:
        return 1.0 if self.clip_norm is None else min(1.0, self.clip_norm / (norm + 1e-6))

    def update(
        self,
        weights: np.ndarray,
        gradients: np.ndarray,
        state: Mapping[str, np.ndarray],
        clip: float,
        rate: float,
        step: int,
    ) -> None:
        """Change `weights` and `state` in place, for `step` counted from 0."""
        rule, coefficients = self._pass(rate, step + 1)
        program, arrays = Program(), [state[name] for name in self.state_names]
        rule(program, weights, gradients, arrays, clip, self.weight_decay, coefficients)
        program.run()


class Sgd(Updater, tag="sgd", frozen=True, kw_only=True):
    momentum: Decay = 0.0

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def _pass(self, rate: float, count: int) -> _Pass:
        return (update.momentum, (rate, self.momentum)) if self.momentum else (update.sgd, (rate,))


class Adagrad(Updater, tag="adagrad", frozen=True, kw_only=True):
    lr: NonNegative = 1e-2
    eps: Positive = 1e-10

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("squares",)

    def _pass(self, rate: float, count: int) -> _Pass:
        return update.adagrad, (rate, self.eps)


class Adam(Updater, tag="adam", frozen=True, kw_only=True):
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: Positive = 1e-8

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("mean", "square")

    def _pass(self, rate: float, count: int) -> _Pass:
        first, second = (1 - power(beta, count) for beta in self.betas)
        return update.adam, (rate / first, *self.betas, self.eps, 1 / math.sqrt(second))


AnyUpdater = Sgd | Adam | Adagrad
