"""Ops with a user's kernels, and the checker, which must find each planted fault."""

import math
from dataclasses import dataclass

import numba
import numpy as np
import pytest

from singa_py import graph as g
from singa_py.graph import Dim, Parameter, kernel_math
from singa_py.graph.computation import apply
from singa_py.graph.op import Op, Result
from singa_py.kernels.pointwise import elementwise
from singa_py.kernels.pointwise.sums import sum_grains
from singa_py.kernels.runtime import threads
from tests.graph.plan.test_plan import MOVES, Model, assert_plan_equals_eager
from tests.reference import assert_same_bits, fma, normal, run

X, W = normal(0, 5, 2, 3, 7), normal(1, 1, 7)


def gate_shape(x, w):
    if x[-1:] != w:
        raise ValueError("it needs a weight for each column")
    return x


@numba.njit
def gate_forward(out, x, w):
    for i, j, k in np.ndindex(x.shape):
        out[i, j, k] = kernel_math.tanh(x[i, j, k] * w[k])


def gate_backward(dx, dw, gradient, out, x, w):
    for k in range(len(w)):
        dw[k] = 0
    for i, j, k in np.ndindex(x.shape):
        slope = gradient[i, j, k] * (1 - out[i, j, k] ** 2)
        dx[i, j, k] = slope * w[k]
        dw[k] = kernel_math.fma(slope, x[i, j, k], dw[k])


gate = g.define_op("gate", gate_shape, gate_forward, gate_backward)


def test_a_user_op_has_our_bits_and_passes_the_checker(cg):
    x, w = cg.add_input(Dim(X.shape[1:], 5), X), cg.add_input((7,), W)
    assert_same_bits(cg.forward(gate(x, w)), cg.forward(g.tanh(x * w)))
    g.check_op(gate, X, W)
    with pytest.raises(ValueError, match=r"gate of \(7,\) and \(2, 3, 7\).*each column"):
        gate(w, x)


def test_a_user_op_with_tied_weights_in_a_plan(monkeypatch):
    monkeypatch.setitem(MOVES, "user", lambda m, x, y: gate(g.transpose(x), m.weight(2)))
    assert_plan_equals_eager(Model([("user", 0), ("user", 0)]), normal(0, 7, 2, 3, 2), 2)


def test_kernel_math_has_the_bits_of_the_ops():
    x = np.abs(normal(0, 50)) * 5
    for name in ("exp", "log", "tanh", "sigmoid"):
        ours = np.float32([getattr(kernel_math, name)(number) for number in x])
        assert_same_bits(ours, run(getattr(elementwise, name), x))
    assert_same_bits(np.float32([kernel_math.fma(a, a, -a) for a in x]), fma(x, x, -x))


def double(out, x):
    for i in range(len(x)):
        out[i] = 2 * x[i]


def double_gradient(dx, gradient, out, x):
    for i in range(len(x)):
        dx[i] = 2 * gradient[i]


def unary(forward=double, backward=double_gradient):
    return g.define_op("mine", lambda x: x, forward, backward)


@pytest.mark.parametrize("option", ["fastmath", "cache", "parallel"])
def test_unsafe_options_are_refused_in_callees_too(option, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    callee = numba.njit(**{option: True})(double)
    for forward in (callee, lambda out, x: callee(out, x)):
        with pytest.raises(ValueError, match=f"forward kernel of mine: remove {option}"):
            unary(forward)


def test_fastmath_is_found_in_the_compiled_code(cg):
    @numba.extending.register_jitable(fastmath=True)
    def hidden(x):
        return x * x + x

    def forward(out, x):
        out[0] = hidden(x[0])

    with pytest.raises(ValueError, match="fastmath"):
        cg.forward(unary(forward)(cg.add_input(1)))


def test_a_changed_kernel_of_the_same_name_is_compiled_afresh(cg):
    def scaled(factor):
        def forward(out, x):
            out[0] = factor * x[0]

        return cg.forward(unary(forward)(cg.add_input(1)))

    assert [scaled(2), scaled(3)] == [2, 3]


def test_an_index_out_of_bounds_raises_and_leaves_nan(cg):
    def forward(out, x):
        out[0] = x[int(x[0])]

    y = unary(forward)(cg.add_input(Dim((1,), 3), [0, 1e6, 0]))
    with pytest.raises(RuntimeError, match=r"forward kernel of mine .* example 1: IndexError"):
        cg.forward(y)
    np.testing.assert_equal(cg.get_value(y), [[0], [np.nan], [0]])


def test_operands_cannot_be_written(cg):
    def backward(dx, gradient, out, x):
        gradient[0] = 0

    with pytest.raises(TypeError, match="backward kernel of mine does not compile"):
        cg.backward(unary(backward=backward)(cg.add_parameters(Parameter([1]))))


def test_a_shape_rule_must_give_a_shape(cg):
    with pytest.raises(ValueError, match="no size below 1"):
        g.define_op("mine", lambda x: (0,), double, double_gradient)(cg.add_input(1))


def skips_the_last(out, x):
    for i in range(len(x) - 1):
        out[i] = 2 * x[i]


def adds_to_its_output(dx, gradient, out, x):
    for i in range(len(x)):
        dx[i] += 2 * gradient[i]


def calls_libm(out, x):
    for i in range(len(x)):
        out[i] = math.exp(x[i]) + math.erf(x[i])


def draws(out, x):
    out[0] = np.random.random()


@pytest.mark.parametrize(
    ("kernels", "reason"),
    [
        ({"forward": skips_the_last}, r"the value .* write every element .*\(0, 6\)"),
        ({"backward": adds_to_its_output}, "gradient of operand 0 .* write every element"),
        ({"forward": calls_libm}, "forward kernel of mine calls (?=.*exp)(?=.*erf)"),
        ({"forward": draws}, "calls .*random"),
    ],
)
def test_the_checker_finds_a_fault_in_a_kernel(kernels, reason):
    with pytest.raises(AssertionError, match=reason):
        g.check_op(unary(**kernels), normal(0, 3, 7))


@dataclass(eq=False)
class Faulty(Op):
    """x + w, but for a fault that no kernel of one example could have."""

    fault: str
    name, runs = "faulty", 0

    def dim(self, inputs):
        return inputs[0]

    def forward(self, program, inputs):
        self.runs += 1
        noise = {"runs": self.runs, "rows": len(inputs[0]), "threads": threads.pool.threads}
        x = elementwise.add(program, inputs[0], noise.get(self.fault, 0) * 1e-6)
        return Result(elementwise.add(program, x, inputs[1]))

    def backward(self, back):
        scale = np.full(back.gradient.shape, 1.01 if self.fault == "all" else 1, np.float32)
        scale[:, 0] *= 1.5 if self.fault == "one" else 1
        total = back.buffer(1)
        rows = len(back.gradient) if self.fault == "grains" else back.grain
        sum_grains(back.program, total, back.gradient, rows)
        return [elementwise.multiply(back.program, back.gradient, scale), total]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("runs", "the value differs between two runs"),
        ("rows", "an example alone"),
        ("threads", "1 and 3 threads"),
        ("grains", "operand 1 differs between a plan and eager evaluation, in grains"),
        ("all", "operand 0 disagrees with finite differences"),
        ("one", "operand 0 disagrees with finite differences"),
    ],
)
def test_the_checker_finds_a_fault_in_an_op(fault, reason):
    def check(op):
        g.check_op(lambda x, w: apply(op, x, w), normal(0, 5, 400), normal(1, 1, 400))

    threads.set_threads(2)
    check(Faulty("none"))
    with pytest.raises(AssertionError, match=reason):
        check(Faulty(fault))
    assert threads.pool.threads == 2


def test_the_checker_refuses_operands_that_would_test_little():
    with pytest.raises(ValueError, match="3 or more"):
        g.check_op(g.tanh, W)
    with pytest.raises(ValueError, match="batch, \\*shape"):
        g.check_op(g.tanh, [1.0, 2.0, 3.0])
    with pytest.raises(AssertionError, match="not finite"):
        g.check_op(g.log, X)
