"""Rows for the table of operations: recurrence with its options. See `layer_op_cases.py`."""

from singa_py import graph as g

WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def torch_recurrence(t, kind, x, weights, state=None, cell=None, reverse=False, with_cells=False):
    """PyTorch's cell, stepped over (batch, time, features)."""
    units = weights[1].shape[1]
    batch = max(len(given) for given in (x, state, cell) if given is not None)
    x, zeros = x.expand(batch, -1, -1), t.zeros(batch, units).double()
    h, c = (zeros if given is None else given + zeros for given in (state, cell))
    module = getattr(t.nn, f"{kind.upper()}Cell")(x.shape[2], units)
    tensors, rows = dict(zip(WEIGHTS, weights, strict=True)), {}
    for time in range(x.shape[1])[:: -1 if reverse else 1]:
        if kind == "lstm":
            h, c = t.func.functional_call(module, tensors, (x[:, time], (h, c)))
        else:
            h = t.func.functional_call(module, tensors, (x[:, time], h))
        rows[time] = t.cat([h, c], 1) if with_cells else h
    return t.stack([rows[time] for time in sorted(rows)], 1)


def options_row(kind, x, units, initial, **options):
    """`x` is a shape, and `initial` has the batch size of each initial value."""
    sums = {"lstm": 4, "gru": 3}[kind] * units

    def keys(operands):
        return options | dict(zip(initial, operands[5:], strict=True))

    def ours(*operands):
        return getattr(g, kind)(*operands[:5], **keys(operands))

    def theirs(t, *operands):
        weights = [weight[0] for weight in operands[1:5]]
        return torch_recurrence(t, kind, operands[0], weights, **keys(operands))

    shapes = [x, (1, sums, x[2]), (1, sums, units), (1, sums), (1, sums)]
    shapes += [(batch, units) for batch in initial.values()]
    return f"{kind} with {', '.join([*initial, *options])}", shapes, ours, theirs


def recurrent_rows(n):
    return [
        options_row("lstm", (n, 3, 2), 3, {"state": n, "cell": n}, reverse=True, with_cells=True),
        options_row("lstm", (1, 2, 2), 19, {"cell": n, "state": 1}),
        options_row("gru", (n, 3, 2), 3, {"state": 1}, reverse=True),
        options_row("gru", (n, 1, 2), 17, {"state": n}),
    ]
