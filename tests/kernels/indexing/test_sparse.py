import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from singa_py.kernels.indexing.sparse import Rows, sum_rows
from tests.reference import assert_same_bits, normal


def by_tree(parts):
    """None stands for a row that a grain did not touch."""
    while len(parts) > 1:
        pairs = [[x for x in parts[i : i + 2] if x is not None] for i in range(0, len(parts), 2)]
        parts = [functools.reduce(np.add, pair) if pair else None for pair in pairs]
    return parts[0]


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 10)), min_size=1, max_size=80))
def test_repeats_add_in_order_and_grains_by_the_tree(entries):
    (ids, grains), values = np.array(entries).T, normal(0, len(entries), 11)
    total = sum_rows([Rows(ids, values)], [grains])
    assert total.ids.tolist() == sorted(set(ids))
    for row, ours in zip(*total, strict=True):
        repeats = [values[(ids == row) & (grains == grain)] for grain in range(11)]
        assert_same_bits(
            ours, by_tree([functools.reduce(np.add, x) if len(x) else None for x in repeats])
        )


@given(
    st.lists(st.lists(st.integers(0, 12), max_size=9), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([1, 2**10 + 1, 3**20, 3**36]),
)
def test_parts_add_in_order_whether_they_are_merged_or_sorted(parts, is_sorted, spread):
    ids = [np.array(sorted(part) if is_sorted else part, np.int64) * spread for part in parts]
    rows = [Rows(some, normal(i, len(some), 19)) for i, some in enumerate(ids)]
    expected = {}
    for part in rows:
        for row, value in zip(*part, strict=True):
            expected[row] = expected[row] + value if row in expected else value
    total = sum_rows(rows)
    assert total.ids.tolist() == sorted(expected)
    for row, ours in zip(*total, strict=True):
        assert_same_bits(ours, expected[row])
