import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.step.shares import split_evenly
from singa_py.tree import PartialSums, Span, subtrees, tree_sum


class Written(str):
    """A sum that shows its brackets."""

    def __add__(self, other):
        return Written(f"({self}+{other})")


def written(span):
    return tree_sum([Written(i) for i in range(*span)])


def test_pairs_by_position_and_a_lone_node_moves_up():
    assert written((0, 7)) == "(((0+1)+(2+3))+((4+5)+6))"
    assert written((0, 5)) == "(((0+1)+(2+3))+4)"


def test_three_workers_send_whole_subtrees_of_eight_grains():
    nodes = [list(subtrees(run, Span(0, 8))) for run in split_evenly(8, 3)]
    assert nodes == [[(0, 2), (2, 3)], [(3, 4), (4, 6)], [(6, 8)]]


@given(st.integers(1, 70), st.lists(st.integers(1, 80), min_size=1, max_size=3), st.randoms())
def test_any_splits_in_any_order_give_the_one_sum(grains, worker_counts, random):
    root = Span(0, grains)
    runs = [run for workers in worker_counts for run in split_evenly(grains, workers)]
    nodes = [node for run in runs for node in subtrees(run, root)]
    random.shuffle(nodes)
    sums, covered = PartialSums(grains, lambda left, right: left + right), set()
    for node in nodes:
        sums.offer(node, written(node))
        covered.update(range(*node))
        assert sums.total == (written(root) if len(covered) == grains else None)


@pytest.mark.parametrize("span", [(1, 3), (0, 3), (4, 9), (2, 2), (-1, 0)])
def test_a_range_that_is_no_node_is_refused(span):
    with pytest.raises(ValueError, match="not a node"):
        PartialSums(8, max).offer(Span(*span), 1)
