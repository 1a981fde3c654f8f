"""Ragged values in ONNX. Inside the graph they are tokens, as in ours, and at its ends padded."""

from onnx import TensorProto

from singa_py.export.builder import Builder, Initializer, Value

ANY_TIME = 0
"""The size of a padded value's time axis. To Reshape, it means the size that the axis has."""


class Time:
    """The nodes that say where the tokens lie in a batch that is padded to any length."""

    def __init__(self, b: Builder, name: str, padded: Value, lengths: Value) -> None:
        """`name` is that of the time axis in the model's inputs and outputs."""
        self._b, self.name = b, name
        size = b.add("Squeeze", b.add("Shape", padded, start=1, end=2))
        self.steps = b.add("Range", Initializer.whole(0), size, Initializer.whole(1))
        """0, 1, and so on up to the padded length."""
        self.is_token = b.add("Less", self.steps, b.add("Unsqueeze", lengths, [1]))
        """(batch, time)"""
        ones = b.add("Cast", self.is_token, to=TensorProto.INT64)
        self.counts = b.add("ReduceSum", ones, [1], keepdims=0)
        self.starts = b.add("CumSum", self.counts, Initializer.whole(0), exclusive=1)
        self._places = b.add("Transpose", b.add("NonZero", self.is_token))
        self.examples = b.add("Gather", self._places, Initializer.whole(0), axis=1)
        """(tokens,)"""
        self._positions = Value(b.add("Gather", self._places, [1], axis=1), (1,))
        rows = b.add("Add", b.add("Unsqueeze", self.starts, [1]), self.steps)
        self._rows = b.add("Mul", rows, ones)

    def positions_from(self, start: int) -> Value:
        if not start:
            return self._positions
        return Value(self._b.add("Add", self._positions, Initializer.whole(start)), (1,))

    def tokens(self, padded: Value) -> Value:
        """From (batch, time, *rest) to (tokens, 1, *rest)."""
        b = self._b
        picked = b.add("GatherND", padded, self._places)
        return Value(b.add("Unsqueeze", picked, [1]), (1, *padded.shape[1:]))

    def padded(self, tokens: Value, fill: Initializer | float = 0.0) -> Value:
        """The inverse of `tokens`."""
        b, rest = self._b, tokens.shape[1:]
        spread = b.add("Gather", b.add("Squeeze", tokens, [1]), self._rows)
        is_token = b.add("Reshape", self.is_token, [-1, ANY_TIME, *[1] * len(rest)])
        return Value(b.add("Where", is_token, spread, fill), (ANY_TIME, *rest))
