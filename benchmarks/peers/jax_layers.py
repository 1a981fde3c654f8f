"""A job's list of layers in JAX. Pictures are channels-last."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Array = Any
Layer = dict[str, Any]


class Weights:
    """Hands out tensors by name, and draws those that it does not have yet."""

    def __init__(self, tensors: dict[str, Array]) -> None:
        self.tensors, self._random = tensors, np.random.default_rng(0)

    def normal(self, name: str, shape: Sequence[int], std: float) -> Array:
        if name not in self.tensors:
            self.tensors[name] = std * self._random.standard_normal(shape, np.float32)
        return self.tensors[name]

    def matrix(self, name: str, *shape: int) -> Array:
        """With the spread of PyTorch's default. The last axis is the outputs."""
        return self.normal(name, shape, 1 / math.sqrt(3 * math.prod(shape[:-1])))

    def zeros(self, name: str, size: int) -> Array:
        return self.normal(name, [size], 0.0)


def _linear(weights: Weights, name: str, x: Array, units: int) -> Array:
    rows = x.reshape(-1, x.shape[-1]) @ weights.matrix(name, x.shape[-1], units)
    return (rows + weights.zeros(f"{name}.bias", units)).reshape(*x.shape[:-1], units)


def _layer_norm(weights: Weights, name: str, x: Array) -> Array:
    gain, bias = (weights.zeros(f"{name}.{part}", x.shape[-1]) for part in ("gain", "bias"))
    return jax.nn.standardize(x, epsilon=1e-5) * (1 + gain) + bias


def _lstm(weights: Weights, name: str, x: Array, units: int) -> Array:
    """The inputs of all times go through one product, outside the loop."""
    recurrent = weights.matrix(f"{name}.hh", units, 4 * units)
    inputs = _linear(weights, f"{name}.ih", x.swapaxes(0, 1), 4 * units)

    def advance(state: tuple[Array, Array], given: Array) -> tuple[tuple[Array, Array], Array]:
        i, f, g, o = jnp.split(given + state[0] @ recurrent, 4, axis=1)
        c = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
        h = jax.nn.sigmoid(o) * jnp.tanh(c)
        return (h, c), h

    zeros, bias = jnp.zeros((len(x), units)), weights.zeros(f"{name}.hh.bias", 4 * units)
    return jax.lax.scan(advance, (zeros, zeros), inputs + bias)[1].swapaxes(0, 1)


def _block(weights: Weights, name: str, x: Array, heads: int) -> Array:
    batch, time, width = x.shape
    qkv = _linear(weights, f"{name}.qkv", _layer_norm(weights, f"{name}.norm1", x), 3 * width)
    q, k, v = (y.reshape(batch, time, heads, -1).swapaxes(1, 2) for y in jnp.split(qkv, 3, axis=2))
    scores = jnp.where(np.tri(time, dtype=bool), q @ k.mT / math.sqrt(width / heads), -jnp.inf)
    mixed = (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(x.shape)
    x = x + _linear(weights, f"{name}.project", mixed, width)
    hidden = _linear(weights, f"{name}.up", _layer_norm(weights, f"{name}.norm2", x), 4 * width)
    # jax.nn.gelu goes through erfc, which is slower.
    hidden = hidden * (0.5 + 0.5 * jax.lax.erf(hidden * math.sqrt(0.5)))
    return x + _linear(weights, f"{name}.down", hidden, width)


def apply_layer(layer: Layer, name: str, weights: Weights, x: Array, key: Array) -> Array:
    std = layer.get("std", 1.0)
    match layer["type"]:
        case "linear" if "tie" in layer:
            return x @ weights.tensors[layer["tie"]].T
        case "linear":
            return _linear(weights, name, x, layer["units"])
        case "conv2d":
            size, filters, padding = layer["kernel"], layer["filters"], [(layer["padding"],) * 2]
            kernel = weights.matrix(name, size, size, x.shape[-1], filters)
            axes = "NHWC", "HWIO", "NHWC"
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), padding * 2, dimension_numbers=axes)
            return x + weights.zeros(f"{name}.bias", filters)
        case "max_pool2d":
            (batch, height, width, channels), size = x.shape, layer["kernel"]
            return x.reshape(batch, height // size, size, width // size, size, channels).max((2, 4))
        case "embedding":
            return jnp.asarray(weights.normal(name, (layer["rows"], layer["units"]), std))[x]
        case "lstm":
            return _lstm(weights, name, x, layer["units"])
        case "positions":
            return x + weights.normal(name, x.shape[1:], std)
        case "transformer":
            return _block(weights, name, x, layer["heads"])
        case "layer_norm":
            return _layer_norm(weights, name, x)
        case "dropout":
            kept = 1 - layer["p"]
            return jnp.where(jax.random.bernoulli(key, kept, x.shape), x / kept, 0)
        case "relu":
            return jax.nn.relu(x)
        case "flatten":
            return x.reshape(len(x), -1)
    raise ValueError(f"the JAX peer has no layer {layer['type']!r}")
