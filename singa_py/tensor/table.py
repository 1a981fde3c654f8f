"""A table of tensors, and the selection of one entry from it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from singa_py.tensor.strided import Tensor


@dataclass(frozen=True)
class _ScalarKey:
    """A copy of a scalar tensor's contents, so that writing to the tensor cannot change a key."""

    dtype: np.dtype
    value: Hashable


def _stored(key: Any) -> Any:
    if isinstance(key, Tensor) and key.is_scalar:
        return _ScalarKey(np.dtype(str) if key.dtype.kind == "U" else key.dtype, key.item())
    return key


class Table(MutableMapping[Any, Any]):
    """A mapping of any keys to any values, made from a mapping or from values keyed 0, 1, ...

    Plain numbers compare by value. A scalar tensor is matched by dtype and value, and is a
    different key from the plain value inside it.
    """

    def __init__(self, entries: Mapping[Any, Any] | Iterable[Any] = ()) -> None:
        pairs = entries.items() if isinstance(entries, Mapping) else enumerate(entries)
        self._entries = {_stored(key): value for key, value in pairs}

    def __getitem__(self, key: Any) -> Any:
        if _stored(key) not in self._entries:
            raise KeyError(key)
        return self._entries[_stored(key)]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._entries[_stored(key)] = value

    def __delitem__(self, key: Any) -> None:
        del self._entries[_stored(key)]

    def __iter__(self) -> Iterator[Any]:
        for key in self._entries:
            yield Tensor(np.array(key.value, key.dtype)) if isinstance(key, _ScalarKey) else key

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and self._entries == Table(other)._entries

    def __repr__(self) -> str:
        return f"Table({dict(self.items())})"


class SelectTensor:
    """Picks a dense tensor from a table, and passes a copy of it through `transformer`.

    `key_tensor` is a scalar tensor or a plain key, such as a number or a string. With
    `is_tensor_key=False`, a scalar tensor stands for the plain value inside it. `transformer` is
    a `Transformer`, or any function from tensor to tensor.
    """

    def __init__(
        self,
        key_tensor: Any,
        is_tensor_key: bool = True,
        transformer: Callable[[Tensor], Any] | None = None,
    ) -> None:
        if isinstance(key_tensor, Tensor):
            if not key_tensor.is_scalar:
                raise ValueError(
                    f"SelectTensor needs a scalar key, not {key_tensor.n_element} elements "
                    f"of shape {key_tensor.shape}"
                )
            key_tensor = key_tensor.copy() if is_tensor_key else key_tensor.item()
        elif not isinstance(key_tensor, Hashable):
            raise TypeError(f"a {type(key_tensor).__name__} cannot be a key")
        if callable(is_tensor_key):
            raise TypeError("pass the transformer by name: SelectTensor(key, transformer=...)")
        self._key, self._transformer = key_tensor, transformer

    def forward(self, table: Table) -> Tensor:
        """A new tensor. The table is never changed."""
        if self._key not in table:
            raise KeyError(f"the table has no key {self._key!r}; its keys are {list(table)}")
        entry = table[self._key]
        if not isinstance(entry, Tensor | np.ndarray):
            raise TypeError(f"entry {self._key!r} is a {type(entry).__name__}, not a dense tensor")
        copy = Tensor(entry.copy())
        return copy if self._transformer is None else transformed(copy, self._transformer)


def transformed(tensor: Tensor, function: Callable[[Tensor], Any]) -> Tensor:
    """Apply a user's function to a tensor, and check that the result is an array."""
    result = function(tensor)
    if not hasattr(result, "__array__"):
        raise TypeError(f"a transformer returns a tensor or an array, not {type(result).__name__}")
    return Tensor(result if isinstance(result, Tensor) else np.asarray(result, order="C"))
