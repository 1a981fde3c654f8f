import tracemalloc

import numpy as np
import pytest

from singa_py.data.encoding import Quantity
from singa_py.random import Stream
from singa_py.use import metrics as module
from singa_py.use.metrics import ClassMetrics, ValueMetrics
from singa_py.use.output import format_metrics
from singa_py.use.readout import Readout


def measured(readout, width, batches):
    metrics = ClassMetrics(readout, (width,), 5)
    for batch in batches():
        metrics.add(*batch)
    return metrics.result(batches)


@pytest.mark.parametrize("most_kept", [100, 10_000])
@pytest.mark.parametrize("kind", ["classes", "flags"])
def test_scores_by_class_with_ties_and_weights(kind, most_kept, monkeypatch):
    reference = pytest.importorskip("sklearn.metrics", reason="scikit-learn is the reference")
    monkeypatch.setattr(module, "_MOST_KEPT_CELLS", most_kept)
    scores = Stream(0).integers((200, 3), -3, 4).astype(np.float32)
    chances, weights = (scores + 3) / 8, Stream(1).uniform(200, dtype=np.float64)
    noisy = scores + Stream(2).integers((200, 3), -3, 4)
    y, chosen = (x > 0 if kind == "flags" else x.argmax(1) for x in (noisy, scores))
    parts = [slice(start, start + 64) for start in range(0, 200, 64)]
    found = measured(
        Readout(kind), 3, lambda: (([scores[p], chances[p]], y[p], weights[p]) for p in parts)
    )
    truth = y if kind == "flags" else np.eye(3)[y]
    assert found["auc"] == pytest.approx(
        reference.roc_auc_score(truth, chances, sample_weight=weights), abs=1e-12
    )
    expected = reference.precision_recall_fscore_support(y, chosen, sample_weight=weights)
    for key, values in zip(("precision", "recall", None, "support"), expected, strict=True):
        assert not key or [each[key] for each in found["by_class"]] == pytest.approx(values)
    shares = expected[3] / weights.sum()
    guessed = np.maximum(shares, 1 - shares).mean() if kind == "flags" else shares.max()
    assert found["baseline_accuracy"] == pytest.approx(guessed)


def test_equal_scores_rank_by_class_and_an_absent_class_has_no_area():
    metrics, scores = ClassMetrics(Readout("classes", list("abcd")), (4,), 2), np.ones((3, 4))
    metrics.add([scores, scores / 4], np.array([0, 1, 2]), np.ones(3))
    found = metrics.result()
    assert (found["top_2_accuracy"], found["auc"]) == (2 / 3, 0.5)
    assert [row[0] for row in found["confusion"]] == [1, 1, 1, 0]
    table = format_metrics(found | {"count": 3, "notes": []}, as_json=False).splitlines()[-4:]
    assert [line.split() for line in table] == [
        ["a", "0.3333", "1.0000", "1"],
        ["b", "-", "0.0000", "1"],
        ["c", "-", "0.0000", "1"],
        ["d", "-", "-", "0"],
    ]


def test_memory_does_not_grow_as_rows_times_classes():
    rows, classes = 6000, 6000

    def batches():
        for y in np.arange(rows).reshape(-1, 100):
            chances = np.zeros((100, classes), np.float32)
            chances[range(100), y] = 1
            yield [chances, chances], y, np.ones(100)

    tracemalloc.start()
    found = measured(Readout("classes"), classes, batches)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found["auc"] == 1 and peak < rows * classes
    assert len(format_metrics(found | {"count": rows, "notes": []}, False).splitlines()) < 40


def test_pairs_are_bounded_and_span_the_data():
    metrics = ValueMetrics(Readout("values", quantity=Quantity(100, 2)), 5000)
    for y in np.arange(5000.0).reshape(-1, 250, 1):
        metrics.add([y + 1], y, np.ones(250))
    pairs = [[100 + 2 * i, 102 + 2 * i] for i in range(0, 5000, 3)]
    assert metrics.result() == {"mae": 2, "pairs": pairs}
