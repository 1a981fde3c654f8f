"""Where the graph departs from DyNet's, or the measured cases are silent."""

import threading

import numpy as np
import pytest

from singa_py import graph
from singa_py.graph import Dim, Index, Parameter, current_graph


def table():
    return Parameter([[1, 2], [3, 4], [5, 6]])


def test_input_is_copied_and_row_major_over_the_batch(cg):
    data = np.arange(12.0)
    x = cg.add_input(Dim((2, 3), 2), data)
    data[:] = 0
    assert cg.forward(x).tolist() == np.arange(12).reshape(2, 2, 3).tolist()


def test_sparse_ids_span_the_batch_and_may_be_empty(cg):
    assert cg.forward(cg.add_input(Dim((2,), 2), [3], [9], default=1)).tolist() == [[1, 1], [1, 9]]
    assert cg.forward(cg.add_input((2,), [], [])).tolist() == [0, 0]


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (((3,), [1, 2]), ValueError),
        (((0,), []), ValueError),
        (((3,), [3], [1]), IndexError),
        (((3,), [-1], [1]), IndexError),
        (((3,), [0, 1], [1]), ValueError),
    ],
)
def test_bad_input_is_refused(cg, arguments, error):
    with pytest.raises(error):
        cg.add_input(*arguments)


@pytest.mark.parametrize(
    ("index", "error"), [(-1, IndexError), ([0, 3], IndexError), ([], ValueError)]
)
def test_a_bad_index_fails_at_evaluation_and_spoils_nothing_before_it(cg, index, error):
    earlier = graph.square(cg.add_input(3))
    row = cg.add_lookup(table(), index)
    with pytest.raises(error):
        cg.forward(row)
    assert cg.get_value(earlier) == 9


def test_the_gradient_goes_to_the_rows_that_made_the_value(cg):
    rows, index = table(), Index(0)
    loss = graph.sum(cg.add_lookup(rows, index))
    cg.forward(loss)
    index.value = 2
    cg.backward(loss)
    assert rows.gradient.tolist() == [[1, 1], [0, 0], [0, 0]]


def test_backward_evaluates_again_after_invalidate(cg):
    w = Parameter([1, 2])
    loss = graph.sum(graph.square(cg.add_parameters(w)))
    cg.forward(loss)
    w.value = [10, 20]
    cg.invalidate()
    cg.backward(loss)
    assert w.gradient.tolist() == [20, 40]


def test_a_returned_value_and_the_cache_never_change_each_other(cg):
    w = Parameter([1, 2])
    p = cg.add_parameters(w)
    first = cg.forward(p)
    cg.get_value(p)[:] = 0
    assert cg.get_value(p).tolist() == [1, 2]
    w.value = [3, 4]
    assert cg.forward(p).tolist() == [3, 4]
    assert first.tolist() == [1, 2]


def test_uses_add_their_gradients_in_reverse_node_order(cg):
    w = Parameter([1])
    p = cg.add_parameters(w)
    a, b, c = (graph.mul(p, cg.add_input(factor)) for factor in (1, 1e8, -1e8))
    cg.backward(graph.add(graph.add(a, b), c))
    assert w.gradient == 1  # first to last, the 1 would be lost


def test_revert_keeps_values_and_makes_later_expressions_stale(cg):
    cg.checkpoint()
    w = Parameter([1])
    kept = cg.add_parameters(w)
    cg.checkpoint()
    gone = cg.add_input(2)
    cg.revert()
    cg.add_input(3)  # takes the same number
    w.value = [5]
    assert cg.get_value(kept) == 1
    with pytest.raises(RuntimeError, match="stale"):
        cg.get_value(gone)
    cg.revert()
    with pytest.raises(RuntimeError, match="stale"):
        cg.get_value(kept)


@pytest.mark.parametrize(("end", "version"), [("clear", 1), ("renew", 2), ("reset", 0)])
def test_ending_a_graph_drops_its_expressions_and_checkpoints(cg, end, version):
    cg.renew()
    cg.checkpoint()
    old = cg.add_input(1)
    getattr(cg, end)()
    new = current_graph().add_input(2)
    current_graph().revert()
    assert (current_graph().version, current_graph().get_value(new)) == (version, 2)
    with pytest.raises(RuntimeError, match="stale"):
        graph.add(old, new)


def test_each_thread_has_its_own_graph(cg):
    theirs = []
    thread = threading.Thread(target=lambda: theirs.append(current_graph().add_input(1)))
    thread.start()
    thread.join()
    ours = cg.add_input(2)
    with pytest.raises(RuntimeError, match="another graph"):
        graph.add(ours, theirs[0])


def test_a_shape_error_names_the_op_and_the_shapes(cg):
    with pytest.raises(ValueError, match=r"add of \(2,\) and \(3,\) x batch 2"):
        graph.add(cg.add_input((2,), [1, 2]), cg.add_input(Dim((3,), 2), range(6)))


def test_graphviz_evaluates_nothing(cg, capsys):
    row = cg.add_lookup(table(), 99)
    graph.mul(graph.tanh(row), row)
    cg.print_graphviz()
    dot = capsys.readouterr().err
    assert 'N1 [label="v1 = tanh(v0)"]' in dot
    assert [line.strip() for line in dot.splitlines() if "->" in line] == [
        "N0 -> N1;",
        "N1 -> N2;",
        "N0 -> N2;",
    ]
