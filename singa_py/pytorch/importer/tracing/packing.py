"""Packed sequences stay padded, as the shape of a real one depends on the lengths."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch.nn import functional
from torch.nn.utils import rnn
from torch.overrides import handle_torch_function, has_torch_function

from singa_py.pytorch.importer.problems import Unsupported

_real_pack, _real_unpack = (
    FunctionType(function.__code__, function.__globals__, argdefs=function.__defaults__)
    for function in (rnn.pack_padded_sequence, rnn.pad_packed_sequence)
)


@dataclass
class _Padded:
    values: torch.Tensor
    """With the batch first."""
    lengths: torch.Tensor

    def __getattr__(self, name: Any) -> NoReturn:
        raise Unsupported(
            "a packed sequence may only go to a recurrent layer or to pad_packed_sequence",
            "Unpack it first",
        )

    __getitem__ = __getattr__


def _pack(
    input: torch.Tensor, lengths: Any, batch_first: bool = False, enforce_sorted: bool = True
) -> _Padded:
    """The examples need no order, so `enforce_sorted` has nothing to enforce."""
    return _Padded(input if batch_first else input.transpose(0, 1), torch.as_tensor(lengths).long())


def _unpack(
    sequence: _Padded,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch would cut the batch to its longest example, on which the others would depend."""
    x, lengths = sequence.values, sequence.lengths
    if total_length is not None:
        x = functional.pad(x, [0, 0] * (x.ndim - 2) + [0, total_length - x.size(1)])
    is_padding = torch.arange(x.size(1)) >= lengths[:, None]
    x = x.masked_fill(is_padding[(..., *[None] * (x.ndim - 2))], padding_value)
    return x if batch_first else x.transpose(0, 1).contiguous(), lengths


def _packed_layer(*args: Any) -> list[torch.Tensor]:
    """One layer's padded states, and its final ones. A trace has an op of this name in its place,
    and the self-check compares that with PyTorch's layer on a real packed sequence."""
    x, lengths, initial, weights, kind, has_biases, bidirectional = args
    if has_torch_function([x]):
        return handle_torch_function(_packed_layer, [x], *args)
    packed = _real_pack(x, lengths, batch_first=True, enforce_sorted=False)
    first = [y[:, packed.sorted_indices] for y in initial]
    options = weights, has_biases, 1, 0.0, True, bidirectional
    states, *finals = getattr(torch, kind)(
        packed.data, packed.batch_sizes, first if kind == "lstm" else first[0], *options
    )
    states, _ = _real_unpack(packed._replace(data=states), True, total_length=x.size(1))
    return [states, *(y[:, packed.unsorted_indices] for y in finals)]


def _through_layers(layer: Any, sequence: _Padded, given: Any) -> tuple[_Padded, Any]:
    x, directions, kind = sequence.values, 1 + layer.bidirectional, layer.mode.lower()
    if given is None:
        sizes = [layer.proj_size or layer.hidden_size, *[layer.hidden_size] * (kind == "lstm")]
        initial = [x.new_zeros(layer.num_layers * directions, x.size(0), n) for n in sizes]
    else:
        initial = list(given) if kind == "lstm" else [given]
    weights, finals = layer.all_weights, []
    for start in range(0, len(weights), directions):
        x = functional.dropout(x, layer.dropout, layer.training) if start else x
        first = [y[start : start + directions] for y in initial]
        own = [y for direction in weights[start : start + directions] for y in direction]
        x, *final = _packed_layer(
            x, sequence.lengths, first, own, kind, layer.bias, layer.bidirectional
        )
        finals.append(final)
    last = tuple(torch.cat(parts) for parts in zip(*finals, strict=True))
    return _Padded(x, sequence.lengths), last if kind == "lstm" else last[0]


def _taking_padded(original: Callable[..., Any]) -> Callable[..., Any]:
    def forward(self: Any, input: Any, hx: Any = None) -> Any:
        return (_through_layers if isinstance(input, _Padded) else original)(self, input, hx)

    return forward


def _redirect(*args: Any, stand_in: Callable[..., Any], **kwargs: Any) -> Any:
    return stand_in(*args, **kwargs)


@contextlib.contextmanager
def _redirected(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Changes the function itself, because people import it under names of their own."""
    before = function.__code__, function.__defaults__, function.__kwdefaults__
    function.__code__, function.__defaults__ = _redirect.__code__, None
    function.__kwdefaults__ = {"stand_in": stand_in}
    try:
        yield
    finally:
        function.__code__, function.__defaults__, function.__kwdefaults__ = before


@contextlib.contextmanager
def sequences_kept_padded() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_redirected(rnn.pack_padded_sequence, _pack))
        stack.enter_context(_redirected(rnn.pad_packed_sequence, _unpack))
        for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN):
            stack.enter_context(patch.object(kind, "forward", _taking_padded(kind.forward)))
        yield
