"""How the user's module is called: with which columns, in which mode, and without changing it."""

import contextlib
import copy
import inspect
import itertools
import random
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.utils.checkpoint

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.pytorch.importer.problems import ImportRefused, Problem, Unsupported, place_of_module
from singa_py.pytorch.importer.tracing.packing import sequences_kept_padded

TARGET_NAMES = (TARGET, "label", "labels", "target", "targets")
_OUTPUT_NAMES = ("logits", "output", "out", "prediction", "predictions")


def arguments_of(module: torch.nn.Module) -> list[inspect.Parameter]:
    """Those of `forward`. If it takes only `*args`, the first of them."""
    every = list(inspect.signature(module.forward).parameters.values())
    named = [x for x in every if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD)]
    return named or [inspect.Parameter(INPUT, inspect.Parameter.POSITIONAL_ONLY)]


def columns_for(
    module: torch.nn.Module, available: Collection[str], own_loss: bool
) -> dict[str, str]:
    """The column for each argument of `forward` that gets one.

    An argument takes the column of its name. The others take x, x1, x2... in order, and in a
    module with its own loss then y.
    """
    arguments = arguments_of(module)
    if len(arguments) == 1 and arguments[0].name in (TARGET, MASK) and INPUT in available:
        return {arguments[0].name: INPUT}
    bound = {x.name: x.name for x in arguments if x.name in available}
    target = next((name for name in TARGET_NAMES if name in available), None)
    if own_loss and target and not bound.keys() & TARGET_NAMES:
        bound |= {x.name: target for x in arguments[1:] if x.name in TARGET_NAMES}
    numbered = (f"{INPUT}{number or ''}" for number in itertools.count())
    spare = [x for x in itertools.takewhile(available.__contains__, numbered) if x not in bound]
    features = [x for x in available if x not in (*TARGET_NAMES, MASK)]
    if len(features) == 1 and features[0] not in (*bound, *spare):
        spare = features
    for argument in arguments:
        is_required = argument.default is argument.empty
        if argument.name in bound:
            continue
        if spare:
            bound[argument.name] = spare.pop(0)
        elif is_required and own_loss and TARGET in available and TARGET not in bound.values():
            bound[argument.name] = TARGET
        elif is_required or (not bound and argument is arguments[-1]):
            name = argument.name if is_required else arguments[0].name
            what = f"forward takes {name!r}, but the data's columns are {sorted(available)}"
            cure = "Give the argument and the column one name, or the argument a default"
            raise ImportRefused([Problem(place_of_module(module), what, cure)])
    return {x.name: bound[x.name] for x in arguments if x.name in bound}


def call_module(module: torch.nn.Module, given: Mapping[str, torch.Tensor]) -> Any:
    """Passes by position as far as it can, because hooks and wrappers often expect that."""
    by_position = itertools.takewhile(
        lambda x: x.name in given and x.kind != x.KEYWORD_ONLY, arguments_of(module)
    )
    names = [x.name for x in by_position]
    return module(*map(given.get, names), **{k: x for k, x in given.items() if k not in names})


def _members(returned: Any) -> dict[Any, torch.Tensor]:
    """The tensors in what a module returned, by name or by position."""
    if isinstance(returned, torch.Tensor):
        return {0: returned}
    if hasattr(returned, "_asdict"):
        returned = returned._asdict()
    elif isinstance(returned, (list, tuple)):
        returned = dict(enumerate(returned))
    elif not isinstance(returned, Mapping):
        names = "loss", *_OUTPUT_NAMES, *getattr(returned, "__dict__", ())
        returned = {name: getattr(returned, name, None) for name in names}
    return {key: x for key, x in returned.items() if isinstance(x, torch.Tensor)}


def results_in(returned: Any, own_loss: bool) -> dict[str, torch.Tensor]:
    """The "loss" if the module has its own, and the "output" if there is one."""
    members, results = _members(returned), {}
    if own_loss:
        unnamed = [key for key in members if isinstance(key, int)]
        fewest = min((members[key].ndim for key in unnamed), default=0)
        keys = ["loss"] if "loss" in members else [k for k in unnamed if members[k].ndim == fewest]
        if len(keys) != 1 or (len(unnamed) > 1 and fewest > 1):
            raise Unsupported(
                "there is no model.loss, and it is not clear which result of forward is the loss",
                'Set model.loss, or return a dict such as {"loss": loss, "output": output}',
            )
        results["loss"] = members.pop(keys[0])
    keys = [key for key in (*_OUTPUT_NAMES, *members) if key in members and members[key].ndim]
    if keys:
        results["output"] = members[keys[0]]
    elif not own_loss:
        raise Unsupported(
            "forward returns no tensor with a row for each example",
            "Return one, or remove model.loss if the module computes its own",
        )
    return results


def named_tensors(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Parameters and buffers. A tied one has only its first name."""
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, x in [*module.named_parameters(), *module.named_buffers()]:
        found.setdefault(id(x), (name, x))
    return dict(found.values())


def as_array(x: torch.Tensor) -> np.ndarray:
    """A copy. NumPy has no bfloat16, so that is widened."""
    x = x.detach().to_dense().cpu()
    return np.array((x.float() if x.dtype == torch.bfloat16 else x).numpy(), order="C")


def state_of(module: torch.nn.Module) -> dict[str, np.ndarray]:
    """The values of the program's tensors, by their main names."""
    return {name: as_array(x) for name, x in named_tensors(module).items()}


def _set_mode(module: torch.nn.Module, training: bool) -> None:
    """A part that the user put in eval mode stays so. If the whole module is, none was chosen."""
    chosen = [x for x in module.modules() if module.training and not x.training]
    module.train(training)
    for part in chosen:
        part.training = False


@contextlib.contextmanager
def restoring_attributes(parts: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Undoes assignments to the modules' attributes, and changes to their lists and dicts."""
    containers: list[Any] = [vars(part) for part in parts]
    containers += [x for own in containers for x in own.values() if isinstance(x, (list, dict))]
    saved = [copy.copy(x) for x in containers]
    try:
        yield
    finally:
        for container, contents in zip(containers, saved, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)


def _no_recomputation(*_: Any, **__: Any) -> Iterator[None]:
    yield


def _reentrant_call(function: Any, preserves_draws: bool, *args: Any) -> Any:
    """As in PyTorch, the weights inside get a gradient only if an argument needs one."""
    if any(isinstance(x, torch.Tensor) and x.requires_grad for x in args):
        return function(*args)
    with torch.no_grad():
        return function(*args)


@contextlib.contextmanager
def _plain_pytorch() -> Iterator[None]:
    """Turns off what changes no result, but would disturb the trace or the self-check."""
    checkpoint = torch.utils.checkpoint
    with (
        # In evaluation, the encoder's fast path is one opaque op.
        patch.object(torch.backends.mha, "_is_fastpath_enabled", False),
        # These checks read values in Python.
        patch.object(torch.distributions.Distribution, "_validate_args", False),
        # Recomputing would draw again, and a plan recomputes by itself where memory is short.
        patch.object(checkpoint, "_checkpoint_without_reentrant_generator", _no_recomputation),
        patch.object(checkpoint.CheckpointFunction, "apply", _reentrant_call),
        sequences_kept_padded(),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@contextlib.contextmanager
def borrowed(
    module: torch.nn.Module, training: bool, values: Mapping[str, np.ndarray] | None = None
) -> Iterator[None]:
    """The module in one mode, on copies of its tensors or on `values`. All is put back afterwards.

    A deep copy would not do, as hooks and lambdas in it would still refer to the original.
    """
    parts, named = list(module.modules()), named_tensors(module)
    others = [x for part in parts for x in vars(part).values() if isinstance(x, torch.Tensor)]
    saved = [(x, x.data, x.requires_grad) for x in (*named.values(), *others) if x.is_leaf]
    generators = random.getstate(), np.random.get_state()
    with restoring_attributes(parts), torch.random.fork_rng(devices=[]), _plain_pytorch():
        try:
            for x, data, _ in saved:
                x.data = data.to("cpu", copy=True)
            for name, value in (values or {}).items():
                named[name].data.copy_(torch.tensor(value))
            _set_mode(module, training)
            yield
        finally:
            random.setstate(generators[0])
            np.random.set_state(generators[1])
            for x, data, requires_grad in saved:
                x.data, x.requires_grad = data, requires_grad
