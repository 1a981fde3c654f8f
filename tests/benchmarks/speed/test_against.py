"""The comparison of two checkouts: whose code runs, and how rounds become ratios."""

import pytest

from benchmarks.harness.command import SINGA_PY, BenchmarkError, Command
from benchmarks.speed.against import HERE, Checkout, alternate


def fake_checkout(path, packages=("launch", "server", "workers")):
    for name in ("singa_py", *packages):
        (path / name).mkdir()
        (path / name / "__init__.py").touch()
    for name in packages:
        (path / "singa_py" / name).symlink_to(f"../{name}")
    (path / "singa_py" / "__main__.py").write_text("print('the other checkout')")
    return Checkout("other", path.resolve(), path / "cache")


def test_a_checkout_runs_its_own_code_from_the_folder_of_another(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE)
    other = fake_checkout(tmp_path)
    other.check_imports()
    with Command(*SINGA_PY, environment=other.environment) as command:
        command.finish(0)
        assert command.output == "the other checkout\n"


def test_a_folder_that_would_run_other_code_is_refused(tmp_path):
    with pytest.raises(BenchmarkError, match="importing singa_py gives"):
        Checkout("other", tmp_path, tmp_path).check_imports()
    other = fake_checkout(tmp_path, packages=("launch", "workers"))
    (tmp_path / "singa_py" / "server").symlink_to(HERE / "server")
    with pytest.raises(BenchmarkError, match=r"importing singa_py\.server gives"):
        other.check_imports()


def test_each_round_gives_a_ratio_and_the_first_side_alternates():
    figures, order = {"this": [1, 6, 2], "other": [2, 4, 2]}, []

    def measure(side):
        order.append(side)
        return figures[side].pop(0)

    assert alternate(measure, ["this", "other"], 3).cells() == ["2", "2", "1.000", "0.500-1.500"]
    assert order == ["this", "other", "other", "this", "this", "other"]
