import pytest

from singa_py.server.reporting.announcements import describe_baseline


@pytest.mark.parametrize(
    ("accuracy", "baseline", "verdict"),
    [(0.77, 0.62, ""), (0.857, 0.764, ""), (0.65, 0.62, "little"), (0.985, 0.9925, "no")],
)
def test_only_a_model_near_guessing_gets_a_verdict(accuracy, baseline, verdict):
    line = describe_baseline("test", accuracy, baseline)
    assert line.partition("The model is ")[2].partition(" better")[0] == verdict
