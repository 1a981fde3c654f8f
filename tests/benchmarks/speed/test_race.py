"""The benchmark's bookkeeping, on trainers that only pretend to train."""

import sys
from xml.etree import ElementTree

import pytest

from benchmarks.speed.chart import svg
from benchmarks.speed.race import Record, race, step_ms
from benchmarks.speed.results import Results, Speeds, load_results
from benchmarks.speed.steps import invalid_reason
from benchmarks.speed.tables import markdown
from benchmarks.speed.trainers import Trainer
from benchmarks.speed.whole_command import WholeCommand

PRETEND = """
import itertools, json, pathlib, sys, time
out = pathlib.Path(sys.argv[1].removeprefix("--out="))
out.mkdir(exist_ok=True)
for n in itertools.count(1):
    line = {"step": 4 * n, "loss": 1 / n, "parameters": 7, "seconds": {"wall": 0.5}}
    with (out / "metrics.jsonl").open("a") as file:
        print(json.dumps(line), file=file)
    time.sleep(0.01)
"""


def test_a_race_goes_on_without_a_trainer_that_fails():
    steady = Trainer("steady", [sys.executable, "-c", PRETEND])
    broken = Trainer("broken", [sys.executable, "-c", "raise SystemExit('no compiler here')"])
    records = race([broken, steady], rounds=2, seconds=0)
    assert records["steady"].turns == [{"wall": 125}] * 2
    assert invalid_reason(records["steady"], parameters=7) is None
    assert "7 parameters" in invalid_reason(records["steady"], parameters=8)
    assert invalid_reason(records["broken"], parameters=7).endswith("no compiler here\n")
    assert "loss went" in invalid_reason(Record(losses=(1.0, float("nan"))), parameters=7)


SAVE_WHEN_STOPPED = """
import pathlib, signal, sys, time
saves = pathlib.Path(sys.argv[1].removeprefix("--out="), "checkpoints")
saves.mkdir(parents=True)
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.1)
    (saves / "step-000000001.safetensors").touch()
    sys.exit(75)
signal.signal(signal.SIGTERM, save)
"""


def test_a_trainer_that_saves_is_charged_for_it():
    saving = Trainer("saving", [sys.executable, "-c", SAVE_WHEN_STOPPED + PRETEND])
    record = race([saving], rounds=1, seconds=0)["saving"]
    assert record.save_seconds >= 0.1
    assert record.turns[0]["wall"] == 125 + record.turns[0]["checkpoints"] > 125


@pytest.mark.parametrize(("seconds", "share"), [(0.3, 0.01), (0.5, 1 / 60), (9, 1 / 60)])
def test_saves_take_their_share_of_the_default_interval(seconds, share):
    record = Record([{"wall": 100}])
    record.charge_saves(seconds)
    assert record.turns[0]["checkpoints"] / record.turns[0]["wall"] == pytest.approx(share)


def test_whole_commands_are_compared_by_their_medians():
    command = WholeCommand(10, 100, "PyTorch threads", [4, 5, 9], [14, 15, 16], [2, 2, 3])
    assert "| 3.00 (3.2, **missed**) | 2.00 |" in markdown(
        Results("", commands={"clicks": command})
    )


def test_the_window_that_holds_a_pause_does_not_count():
    lines = [{"step": step, "seconds": {"wall": s}} for step, s in [(10, 99), (20, 1), (30, 3)]]
    assert step_ms(lines) == {"wall": 200}


def test_ratios_are_over_the_best_variant_that_counts(tmp_path):
    def record(*times, failure=None):
        return Record([{"wall": ms} for ms in times], (2.0, 1.0), failure=failure)

    records = {
        "singa-py local": record(1, 2, 9),
        "singa-py MPI": record(4),
        "PyTorch threads": record(12),
        "PyTorch threads compiled": record(10),
        "PyTorch DDP": record(16),
        "PyTorch DDP compiled": record(1, failure="it did not learn"),
    }
    Results("a machine", {"adult": Speeds(records, 10**6, 1e9)}).save(tmp_path / "results.json")
    results = load_results(tmp_path / "results.json", "a machine")
    assert "| adult | 5.00 (4) | 4.00 (5, **missed**) | - |" in markdown(results)
    assert "| 1.00 | 50% | 1 |" in markdown(results)
    assert "5.00 (2 ms)" in ElementTree.fromstring(svg(results.speeds)).itertext()
