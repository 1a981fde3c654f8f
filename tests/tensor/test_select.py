"""Tables, SelectTensor and transformers."""

import numpy as np
import pytest

from singa_py.tensor import SelectTensor, Table, Tensor, Transformer, scalar, sparse


def test_positions_count_from_0_and_numbers_compare_by_value():
    table = Table(["first", ["any", "object"]])
    assert (list(table), table[0], table[1.0]) == ([0, 1], "first", ["any", "object"])


def test_a_scalar_key_is_matched_by_dtype_and_value():
    key = scalar(1)
    table = Table({key: "tensor", 1: "plain", scalar("a"): "word"})
    key[...] = 2
    assert (table[scalar(1)], table[1], table[scalar("a")]) == ("tensor", "plain", "word")
    assert not any(other in table for other in (key, scalar(1, dtype="float64"), "a"))
    assert Table(table) == table
    del table[scalar(1)]
    assert list(table.values()) == ["plain", "word"]


def test_each_result_is_new_and_the_table_is_unchanged():
    def double_in_place(t):
        t *= 2
        return t

    table = Table({"x": Tensor([1, 2])})
    for transformer in None, double_in_place, Transformer().apply(double_in_place):
        select = SelectTensor("x", transformer=transformer)
        first, second = select.forward(table), select.forward(table)
        first[...] = 0
        assert second.tolist() == ([2, 4] if transformer else [1, 2])
        assert table["x"].tolist() == [1, 2]


def select(key, transformer=None):
    table = Table({"x": Tensor(2, 3), "trees": [()], "sparse": sparse([2]), "word": scalar("a")})
    return SelectTensor(key, transformer=transformer).forward(table)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "scalar key", lambda: SelectTensor(Tensor([1]))),
        (ValueError, "scalar key", lambda: SelectTensor(Tensor())),
        (TypeError, "cannot be a key", lambda: SelectTensor([1])),
        (TypeError, "by name", lambda: SelectTensor("x", Transformer())),
        (KeyError, "its keys are", lambda: select("y")),
        (TypeError, "not a dense", lambda: select("trees")),
        (TypeError, "not a dense", lambda: select("sparse")),
        (TypeError, "of a string", lambda: select("word", Transformer().exp())),
        (TypeError, "not NoneType", lambda: select("x", lambda t: None)),
        (ValueError, r"add: shape \(2,\)", lambda: select("x", Transformer().add(Tensor(2)))),
    ],
)
def test_refused(error, message, call):
    with pytest.raises(error, match=message):
        call()


STEPS = {
    ("add", 0.3): lambda x: x + 0.3,
    ("sub", 2): lambda x: x - 2,
    ("mul", (1, 2, 3)): lambda x: x * [1, 2, 3],
    ("div", (1, 2, 3)): lambda x: x / [1, 2, 3],
    ("pow", 3): lambda x: x**3,
    ("pow", 0.5): lambda x: x**0.5,
    ("ge", 0.25): lambda x: x >= 0.25,
    ("eq", 0): lambda x: x == 0,
    ("t",): np.transpose,
    ("inv",): lambda x: 1 / x,
    ("sigmoid",): lambda x: 1 / (1 + np.exp(-x)),
} | {
    (function.__name__.replace("absolute", "abs"),): function
    for function in (
        np.sqrt,
        np.square,
        np.log,
        np.log1p,
        np.exp,
        np.floor,
        np.ceil,
        np.negative,
        np.abs,
        np.tanh,
        np.sign,
    )
}


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("step", STEPS, ids=str)
def test_a_step_agrees_with_numpy(step, dtype):
    x = np.array([[-3.5, -0.75, 0], [0.25, 1, 7.125]])
    with np.errstate(all="ignore"):
        expected = STEPS[step](x).astype(dtype)
    result = np.asarray(getattr(Transformer(), step[0])(*step[1:])(x.astype(dtype)))
    np.testing.assert_allclose(result, expected, rtol=4 * np.finfo(dtype).eps, strict=True)


def test_an_operand_is_rounded_to_the_dtype_first():
    assert Transformer().eq(0.1)(scalar(0.1)).item() == 1
    assert Transformer().pow(2).log()(scalar(1)).shape == ()


def test_integers_neither_wrap_nor_truncate():
    pixels = Tensor([0, 255], dtype="uint8")
    centred, scaled = Transformer().sub(128)(pixels), Transformer().div(510)(pixels)
    assert (centred.tolist(), centred.dtype) == ([-128, 127], np.int64)
    assert (scaled.tolist(), scaled.dtype) == ([0, 0.5], np.float32)
    assert Transformer().add(1).floor()(np.array([2**60])).item() == 2**60 + 1


def test_a_chain_is_not_changed_by_later_steps_or_by_its_operands():
    shift = Tensor([1, 2])
    start = Transformer().add(shift)
    longer = start.mul(10)
    shift[...] = 0
    assert (start([1, 1]).tolist(), longer([1, 1]).tolist()) == ([2, 3], [20, 30])
