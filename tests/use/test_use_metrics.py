import numpy as np
import pytest

from singa_py.data.encoding import Quantity
from singa_py.random import Stream
from singa_py.use.metrics import ClassMetrics, ValueMetrics, auc
from singa_py.use.readout import Readout


def test_auc_with_ties_and_weights():
    metrics = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the reference")
    scores, weights = Stream(0).integers(200, 0, 6), Stream(1).uniform(200, dtype=np.float64)
    truth = scores + Stream(2).integers(200, 0, 6) > 5
    expected = metrics.roc_auc_score(truth, scores, sample_weight=weights)
    assert auc(scores, truth, weights) == pytest.approx(expected, abs=1e-12)
    assert auc(scores, truth | True, weights) is None


def test_equal_scores_rank_by_class_and_an_absent_class_has_no_area():
    metrics, scores = ClassMetrics(Readout("classes", list("abcd")), (4,), 2), np.ones((3, 4))
    metrics.add([scores, scores / 4], np.array([0, 1, 2]), np.ones(3))
    found = metrics.result()
    assert (found["top_2_accuracy"], found["auc"]) == (2 / 3, 0.5)
    assert [row[0] for row in found["confusion"]] == [1, 1, 1, 0]


def test_pairs_are_bounded_and_span_the_data():
    metrics = ValueMetrics(Readout("values", quantity=Quantity(100, 2)), 5000)
    for y in np.arange(5000.0).reshape(-1, 250, 1):
        metrics.add([y + 1], y, np.ones(250))
    pairs = [[100 + 2 * i, 102 + 2 * i] for i in range(0, 5000, 3)]
    assert metrics.result() == {"mae": 2, "pairs": pairs}
