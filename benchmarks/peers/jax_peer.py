"""Train a job's classifier in JAX: a step is one compiled call that updates its state in place."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.peers.jax_layers import Array, Layer, Weights, apply_layer
from benchmarks.peers.peer import Examples, Log, parser

_ADAGRAD_EPS = 1e-10


def _updater(settings: dict[str, Any]) -> Any:
    rate, betas = settings["lr"], settings.get("betas", (0.9, 0.999))
    rule = {
        "adagrad": optax.adagrad(rate, initial_accumulator_value=0, eps=_ADAGRAD_EPS**2),
        "adam": optax.adam(rate, *betas),
        "adamw": optax.adamw(rate, *betas, weight_decay=settings.get("weight_decay", 0.01)),
    }[settings["type"]]
    clip_norm = settings.get("clip_norm")
    return optax.chain(optax.clip_by_global_norm(clip_norm), rule) if clip_norm else rule


def _objective(layers: Sequence[Layer], scaling: list[float] | None) -> Callable[..., Array]:
    def loss(tensors: dict[str, Array], x: Array, y: Array, step: Array) -> Array:
        if scaling:
            x = (jnp.moveaxis(x, 1, -1).astype(jnp.float32) - scaling[0]) * (1 / scaling[1])
        weights, key = Weights(tensors), jax.random.key(step)
        for position, layer in enumerate(layers):
            x = apply_layer(layer, layer.get("name", str(position)), weights, x, key)
        return optax.softmax_cross_entropy_with_integer_labels(x, y).mean()

    return loss


def _distinct(ids: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `ids` touch, padded with ones past the table, and each id's place in them.

    NumPy sorts faster than XLA, and does it while the previous step runs.
    """
    touched, places = np.unique(ids, return_inverse=True)
    return np.concatenate([touched, rows + np.arange(ids.size - len(touched))]), places


def main() -> None:
    options = parser(__doc__).parse_args()
    job, examples = options.job, Examples(options.examples, options.job)
    first, *rest = job["model"]["layers"]
    if first["type"] == "embedding":
        first = first | {"rows": examples.rows_of(first)}
    is_sparse, updater = first.get("sparse", False), _updater(job["updater"])
    objective = _objective(rest if is_sparse else [first, *rest], examples.scaling)

    def step(state: Any, x: Any, y: Array) -> tuple[Any, Array]:
        tensors, moments, table, count = state
        if is_sparse:
            (values, squares), (touched, places) = table, x
            hints: dict[str, Any] = {"indices_are_sorted": True, "unique_indices": True}
            loss, (gradients, of_rows) = jax.value_and_grad(
                lambda tensors, rows: objective(tensors, rows[places], y, count), (0, 1)
            )(tensors, values.at[touched].get(mode="clip", **hints))
            squares = squares.at[touched].add(of_rows**2, mode="drop", **hints)
            roots = jnp.sqrt(squares.at[touched].get(mode="clip", **hints)) + _ADAGRAD_EPS
            change = -job["updater"]["lr"] * of_rows / roots
            table = values.at[touched].add(change, mode="drop", **hints), squares
        else:
            loss, gradients = jax.value_and_grad(objective)(tensors, x, y, count)
        changes, moments = updater.update(gradients, moments, tensors)
        return (optax.apply_updates(tensors, changes), moments, table, count + 1), loss

    tensors: dict[str, Array] = {}
    (x, y), table = next(examples.batches()), []
    if is_sparse:
        values = Weights({}).normal("table", (first["rows"], first["units"]), 1.0)
        x, table = values[x], [values, np.zeros_like(values)]
    jax.eval_shape(lambda: objective(tensors, x, y, 0))  # which draws the initial values
    log = Log(options.out, options.log_every, sum(x.size for x in [*tensors.values(), *table[:1]]))
    state = jax.tree.map(jnp.array, (tensors, updater.init(tensors), tuple(table), np.int32(0)))
    compiled = jax.jit(step, donate_argnums=0)
    for x, y in examples.batches():
        state, loss = compiled(state, _distinct(x, first["rows"]) if is_sparse else x, y)
        log.count_step(loss)


if __name__ == "__main__":
    main()
