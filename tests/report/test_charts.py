import pytest
from hypothesis import given
from hypothesis import strategies as st

from singa_py.report.charts import downsample, linear_axis, value_axis

values = st.floats(width=32, allow_nan=False, allow_infinity=False)


@given(values, values)
def test_an_axis_covers_its_values_with_a_few_distinct_ticks(a, b):
    axis = value_axis(min(a, b), max(a, b))
    assert 0 <= axis.place(min(a, b)) <= axis.place(max(a, b)) <= 100
    assert 2 <= len({label for _, label in axis.ticks}) == len(axis.ticks) <= 7


@pytest.mark.parametrize(
    ("axis", "labels"),
    [
        (value_axis(0.12, 0.68), "0 0.2 0.4 0.6 0.8"),
        (value_axis(0.002, 3), "0.001 0.01 0.1 1 10"),
        (linear_axis(0, 1, whole=True), "0 1"),
        (linear_axis(0, 46_000, whole=True), "0 10k 20k 30k 40k 50k"),
    ],
)
def test_ticks_are_round(axis, labels):
    assert [label for _, label in axis.ticks] == labels.split()


def test_thinning_keeps_the_ends_and_the_spikes():
    points = [(step, {777: 50.0, 9001: -3.0}.get(step, step % 7)) for step in range(20_000)]
    kept = downsample(points)
    assert len(kept) <= 502 and kept == sorted(kept) and set(kept) <= set(points)
    assert {points[0], points[777], points[9001], points[-1]} <= set(kept)
