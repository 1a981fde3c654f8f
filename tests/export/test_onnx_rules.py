"""Each op that a static model in Python may use, in ONNX Runtime and in our own graph."""

import numpy as np
import onnx
import onnxruntime
import pytest

from singa_py import graph as g
from singa_py.export import builder
from singa_py.export.builder import Builder, NotExportable
from singa_py.export.model import translate
from singa_py.graph.computation import apply, separate_graph
from singa_py.graph.leaves import Input
from singa_py.graph.ops.pointwise.activations import floor, hardsigmoid, hardswish
from singa_py.graph.ops.shape.computed_ids import ComputedIds, add_at


def shared(*shape):
    return g.current_graph().add_input(shape, np.random.default_rng(1).normal(size=shape))


# x has examples of (3, 4), and ids of (2,), each from 0 to 2.
CASES = {
    "functions": lambda x, ids: g.log(g.sqrt(g.exp(x))) + g.abs(x) ** 1.5 - 2 / (x * x + 1),
    "broadcasts": lambda x, ids: x[0] * x + shared(2, 1, 4) - x[1, 1],
    "comparisons": lambda x, ids: (x < x[0]) + 2 * (x >= x[1]) + 4 * g.equal(x, x[2]),
    "choices": lambda x, ids: g.where(g.not_equal(x, x[0]), g.clamp(x, -0.5, 0.5), 3.0),
    "softmaxes": lambda x, ids: g.softmax(x, 0) + g.log_softmax(x),
    "reductions": lambda x, ids: g.sum(x) + g.mean(x, 0) + g.max(x, 1, keepdims=True),
    "shapes": lambda x, ids: g.transpose(g.reshape(x, (2, 3, 2)), (1, 2, 0)),
    "joins": lambda x, ids: g.stack([g.concat([x, shared(3, 1)], 1), shared(3, 5)], 1),
    "slices": lambda x, ids: x[::-1, None, 1::2] + x[-1, 3:1:-1],
    "take": lambda x, ids: g.take(x, [3, -1, 0], 1),
    "take by ids": lambda x, ids: g.take(x, ids, 1) + g.take(shared(3, 3), ids, 1),
    "take by fixed ids": lambda x, ids: g.take(x, g.Ids.of([[[1], [0]]]), 1),
    "matrices": lambda x, ids: shared(2, 5, 3) @ x @ g.transpose(x) @ g.tanh(shared(3, 2)),
    "vectors": lambda x, ids: x[0] @ x[1] + x @ x[0] + shared(4) @ g.transpose(x) + x @ shared(4),
    "shared and vector": lambda x, ids: shared(2, 3, 4) @ x[0] + x[1] @ shared(2, 4, 3),
    "bare layer norm": lambda x, ids: g.layer_norm(x) + g.layer_norm(x, None, shared(4)),
    "grouped and rotary attention": lambda x, ids: g.attention(
        x @ shared(4, 32) / 3, 4, kv_heads=2, rotary=50, scale=0.3
    ),
    "attention with lengths": lambda x, ids: g.attention(
        (shared(2, 4), x, x[:, :2]), 1, False, lengths=g.Ids.of([2]), bias=x[:, 0], rotary=[0.7]
    ),
    "attention with a mask": lambda x, ids: g.attention(
        (x, x, x), 2, mask=x[:, :3] > 0, bias=shared(2, 3, 3)
    ),
    "bare rms norm": lambda x, ids: g.rms_norm(x) + g.rms_norm(x, shared(4), 0.1),
    "group norms": lambda x, ids: g.instance_norm(x) + g.group_norm(x, 1, None, shared(3)),
    "running sums": lambda x, ids: g.cumsum(x) + g.cumsum(g.stop_gradient(x), 0),
    "large arguments": lambda x, ids: g.softplus(x * 99) + g.silu(x * 99) + g.elu(x * 99, 0.3),
    "errors": lambda x, ids: g.huber_loss(x, shared(3, 4), 0.7) + g.l1_loss(x, x[::-1]),
    "labels": lambda x, ids: g.cross_entropy(x[:2], ids, [1, 2, 3, 4], 0.1),
    "hard gates": lambda x, ids: hardswish(x * 3) + hardsigmoid(x * 3) + floor(x * 3),
    "computed ids": lambda x, ids: g.take(x, ComputedIds(floor(g.sigmoid(x[0]) * 3), 3, "a test")),
    "sums at ids": lambda x, ids: add_at(x[:, :2, None], ids, 3),
    "soft labels": lambda x, ids: g.cross_entropy(x, g.softmax(x[::-1]), [1, 2, 3, 4], 0.1),
    "gru in reverse": lambda x, ids: g.gru(
        shared(5, 2), shared(12, 2), shared(12, 4), state=x[0], reverse=True
    ),
    "lstm from a cell": lambda x, ids: g.lstm(x, shared(8, 4), shared(8, 2), cell=x[0, :2]),
    "lstm with cells": lambda x, ids: g.lstm(
        x, shared(8, 4), shared(8, 2), shared(8), state=shared(2), reverse=True, with_cells=True
    ),
    "one bias": lambda x, ids: g.gru(x, shared(6, 4), shared(6, 2), None, shared(6)),
}


def exported(function, rows):
    """The ONNX model, some inputs, and what our graph makes of them."""
    random, b = np.random.default_rng(rows), Builder()
    x, ids = random.normal(size=(rows, 3, 4)).astype(np.float32), random.integers(0, 3, (rows, 2))
    inputs = {id(x): b.input("x", np.float32, (3, 4)), id(ids): b.input("ids", np.int64, (2,))}
    with separate_graph() as graph:
        result = function(apply(Input(x)), g.Ids(ids, (0, 2), is_data=True))
        b.output("result", *translate(b, [result], lambda buffer: inputs[id(buffer)], {}))
        return b.model({}), {"x": x, "ids": ids}, graph.get_value(result)


@pytest.mark.parametrize("case", CASES)
def test_an_op_means_the_same_in_onnx(case):
    model, inputs, expected = exported(CASES[case], 3)
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    for rows in (1, 3):
        (found,) = session.run(None, {name: x[:rows] for name, x in inputs.items()})
        np.testing.assert_allclose(found, expected[:rows], rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, ids: x - g.mean_batch(x), "sum_batch mixes the examples"),
        (lambda x, ids: g.is_correct(x[:2], ids), "the op is_correct has no ONNX form"),
        (lambda x, ids: g.define_op("relu", tuple, shared, shared)(x), "the op relu has no ONNX"),
        (lambda x, ids: x + g.as_batch([shared(4)] * 3), "fixed batch of 3"),
        (lambda x, ids: g.take(x, g.Ids.of([0, 1, 2])), "fixed batch of 3"),
        (lambda x, ids: shared(4), "does not depend on the examples"),
    ],
)
def test_what_has_no_onnx_form_is_refused_by_name(function, message):
    with pytest.raises(NotExportable, match=message):
        exported(function, 3)


def test_a_model_past_the_limit_of_protobuf_is_refused(monkeypatch):
    monkeypatch.setattr(builder, "_MOST_BYTES", 1000)
    with pytest.raises(NotExportable, match="an ONNX file holds at most 1,000"):
        exported(lambda x, ids: x @ shared(4, 100), 3)
