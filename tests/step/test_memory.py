"""A job is fitted into its memory with the same bits, or refused with the figure."""

import json
import os
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tomli_w

from singa_py import JobError
from singa_py.job import load_job, prepare
from singa_py.job.building.training import Fit
from singa_py.job.spec.sizes import format_size, parse_size
from singa_py.launch.cli.inspection import check
from singa_py.machine import granted_memory
from singa_py.mapped import release
from singa_py.step import footprint, memory
from singa_py.step.executor import Executor, from_batch, from_split
from singa_py.step.footprint import Footprint, Load
from singa_py.step.memory import fitted, plan_memory
from singa_py.step.passes import ReadOut
from singa_py.step.stopwatch import Stopwatch
from singa_py.step.weights import Weights
from singa_py.tree import Span
from tests.job.building.test_large_tables import job_of as table_job
from tests.reference import normal
from tests.training.harness import Command, Layout, fail, train, write_job

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's /proc")
TABLE_ROWS = 10**9 // 64  # a table of 1 GB
# The command line, which prints its own peak at the end, and whether it compiled a kernel.
MEASURED = """
import atexit, pathlib, runpy, sys
atexit.register(lambda: print("compiled:", "numba" in sys.modules))
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
runpy.run_module("singa_py", run_name="__main__")
"""


def deep_job(folder, positions, batch, grain, depth=12, p=0.0):
    """Its activations far outweigh its parameters."""
    block = [{"type": "linear", "units": 16}, {"type": "tanh"}, {"type": "dropout", "p": p}]
    head = [{"type": "flatten"}, {"type": "linear", "units": 2}]
    job = {
        "data": {"normalize": "none"},
        "model": {"layers": block * depth + head, "loss": "cross_entropy"},
        "train": {"batch": batch, "grain": grain, "steps": 1},
        "updater": {"type": "adam", "lr": 0.01},
    }
    return write_job(folder, job, train=(normal(0, batch, positions, 2), np.arange(batch) % 2))


def executor_of(training):
    weights = Weights(training.declarations)
    weights.load(training.initial_value)
    return Executor.for_training(training, weights, Stopwatch())


def peak_in(status):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def measured(job, folder, *overrides):
    """A run's digest and peak. No limit covers compiling, so a run that compiled is repeated."""
    for _ in range(2):
        out = Path(tempfile.mkdtemp(dir=folder), "run")
        words = ["train", job, "--out", out, *(f"--set={x}" for x in overrides)]
        with Command(sys.executable, "-c", MEASURED, *words, out=out) as run:
            if "compiled: False" in run.succeed().stdout:
                break
    return run.result["digest"], peak_in(run.stdout)


def size_after(words, text):
    return parse_size(re.search(rf"{words} ([\d.]+ [MG]B)", text)[1])


@pytest.mark.parametrize(
    ("group", "files", "slurm", "megabytes"),
    [
        ("", {}, {}, 100),
        ("0::/a/b", {"a/memory.max": 7 << 20, "a/b/memory.max": "max"}, {}, 7),
        ("0::/", {"memory.max": 200 << 20}, {}, 100),
        ("5:cpu:/\n4:memory:/hidden", {"memory/memory.limit_in_bytes": 9 << 20}, {}, 9),
        ("", {}, {"MEM_PER_NODE": "30"}, 30),
        ("", {}, {"MEM_PER_NODE": "0"}, 100),  # --mem=0 asks for the whole node
        ("0::/", {"memory.max": 50 << 20}, {"MEM_PER_CPU": "5", "CPUS_ON_NODE": "4"}, 20),
    ],
)
def test_the_tightest_limit_counts(group, files, slurm, megabytes, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 10 << 10)
    for name in ("MEM_PER_NODE", "MEM_PER_CPU", "CPUS_ON_NODE"):
        monkeypatch.setenv(f"SLURM_{name}", slurm.get(name, ""))
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": group, **named}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert granted_memory(tmp_path) == megabytes << 20


def test_sizes_are_read_and_shown_rounded_up():
    assert [*map(parse_size, ["3.5GB", "512 MiB", "2tb"])] == [35 * 10**8, 2**29, 2 * 10**12]
    assert [*map(format_size, [10**6 + 1, 10**9 - 1, 2**31])] == ["2 MB", "1.00 GB", "2.15 GB"]


@pytest.mark.parametrize("text", ['"2"', "2G", "-1GB", "0GB", "1e3MB", "lots", '""'])
def test_a_limit_that_is_no_size_is_refused(text, tmp_path):
    with pytest.raises(JobError, match=r'cluster\.memory.*is no size.*"2GB"'):
        table_job(tmp_path, 10, f"cluster.memory={text}")


@pytest.mark.parametrize(
    ("sparse", "overrides", "load", "parameters", "gradients"),
    [
        (True, [], None, 3, 0),  # the table and Adam's two states
        (True, ["cluster.servers=2"], Load(0, 1, 1 / 2, 1), 1.5, 0),
        (True, ["cluster.servers=2"], Load(1, 0, 0, 1), 0, 0),
        (True, ["train.mode=local", "train.groups=4", "train.period=2"], None, 1 + 4 * 2, 0),
        (False, [], None, 3, 1),
        (False, ["cluster.workers=2"], None, 3, 2 + 1),  # the workers share the weights
        (False, ["cluster.workers=2", "cluster.servers=1"], None, 3 + 2 * 2, 2 + 2),
        (False, ["train.mode=stale", "train.staleness=5"], Load(0, 1, 1, 1), 3 + 6, 6),
    ],
)
def test_the_copies_of_a_tensor_are_counted(
    tmp_path, sparse, overrides, load, parameters, gradients
):
    job = table_job(tmp_path, TABLE_ROWS, *overrides, sparse=sparse)
    peak = Footprint(prepare(job), load or Load.whole(job)).state()
    assert (peak.parameters / 1e9, peak.gradients / 1e9) == pytest.approx(
        (parameters, gradients), abs=0.1
    )


def test_a_table_that_needs_several_machines_is_refused_only_where_it_must_lie_whole(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "granted_memory", lambda: 2 * 10**9)
    job = table_job(tmp_path, TABLE_ROWS, "cluster.servers=3")
    assert plan_memory(prepare(job), Load(1, 0, 0, 1)).peak.total < 2 * 10**8
    with pytest.raises(JobError, match=r"at least 3\.\d+ GB.*granted 2\.00 GB.*cluster\.servers"):
        plan_memory(prepare(job), Load.whole(job))
    assert "for each, the expected peak is 1." in check(
        tmp_path / "job.toml", ["cluster.servers=3"]
    )
    with pytest.raises(JobError, match="at least"):
        check(tmp_path / "job.toml", [])


def test_a_tighter_limit_narrows_the_passes_and_then_recomputes_with_the_same_bits(tmp_path):
    job = deep_job(tmp_path, positions=512, batch=7, grain=1, p=0.1)
    overrides, fits, results = [], [], set()
    with pytest.raises(JobError, match=r"cluster\.memory.*needs about.*Raise it"):
        for _ in range(20):
            training = prepare(load_job(job, overrides))
            fit, peak, limit = plan_memory(training, load := Load.whole(training.job))
            assert peak.total <= limit
            gradient = executor_of(fitted(training, load)).train(
                from_batch(training, 1, Span(0, 7))
            )
            results.add(gradient.dense.tobytes() + gradient.metrics.tobytes())
            fits.append(fit)
            overrides = [f"cluster.memory={peak.total / 1e6 - 0.001:f}MB"]
    assert fits[:4] == [Fit(), Fit(4), Fit(2), Fit(1)]
    assert fits[-1].recomputed > fits[4].recomputed > 0
    assert len(results) == 1


@pytest.mark.parametrize(("leaves", "grains"), [(2, 1), (4, 1), (7, 3), (8, 1), (11, 2)])
def test_an_executor_takes_the_gradients_that_are_counted(tmp_path, leaves, grains):
    training = prepare(load_job(deep_job(tmp_path, 2, leaves, 1, depth=1)))
    executor = executor_of(training)
    executor._most_rows = grains
    executor.train(from_batch(training, 0, Span(0, leaves)))
    assert len(executor._pool._buffers) == 1 + footprint._passes(leaves, grains).gradients


@needs_proc
def test_mapped_data_that_does_not_fit_is_never_resident_whole(tmp_path):
    job = {
        "data": {"normalize": "standard"},
        "model": {"layers": [{"type": "linear", "units": 2}], "loss": "cross_entropy"},
        "train": {"batch": 8, "steps": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    x = np.ones((25_000, 1000), np.float32)
    path = write_job(tmp_path, job, train=(x, np.arange(len(x)) % 2))
    limit = size_after("expected peak", check(path, [])) - x.nbytes // 2
    held = load_job(path, [f"cluster.memory={format_size(limit)}"])

    def growth():
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = peak_in(Path("/proc/self/status").read_text())
        training = fitted(prepare(held), Load.whole(held))
        executor = executor_of(training)
        for step in range(200):
            executor.train(from_batch(training, step, Span(0, 4)))
        training.summary.describe()
        return peak_in(Path("/proc/self/status").read_text()) - before

    growth()  # compiles the kernels
    assert growth() < x.nbytes / 2


def test_changes_to_a_private_mapping_are_never_dropped(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(10_000))
    array = np.load(tmp_path / "x.npy", mmap_mode="c")
    array += 1
    release(array)
    assert array.all()


@needs_proc
def test_a_run_peaks_as_expected_and_stays_within_the_least_limit_that_is_accepted(tmp_path):
    job = deep_job(tmp_path, positions=16_384, batch=12, grain=6)
    status, refusal = fail(job, tmp_path / "refused", Layout(), "--set=cluster.memory=100MB")
    assert status == 2 and not (tmp_path / "refused").exists()
    least = size_after("needs about", refusal)
    held = f"cluster.memory={format_size(least)}"
    assert "recomputes activations" in check(job, [held])
    digests, peaks = zip(measured(job, tmp_path), measured(job, tmp_path, held), strict=True)
    expected = [size_after("expected peak", check(job, overrides)) for overrides in ([], [held])]
    assert expected == pytest.approx(peaks, rel=0.2)
    assert peaks[1] <= least < peaks[0]
    two = Layout(workers=2)
    least = size_after("needs about", fail(job, tmp_path / "no", two, f"--set={held}")[1])
    held = f"--set=cluster.memory={format_size(least)}"
    assert {*digests} == {train(job, tmp_path / "two", two, held).result["digest"]}


def sequences_job(folder, *overrides, test_length=3000):
    for split, length in (("train", 30), ("test", test_length)):
        lines = [json.dumps({"x": [1] * (length - i % 3), "y": i % 2}) for i in range(32)]
        (folder / f"{split}.jsonl").write_text("\n".join(lines))
    layers = [{"type": "embedding", "units": 256}, {"type": "tanh"}, {"type": "time_pool"}]
    job = {
        "data": {"format": "sequences", "train": "train.jsonl", "test": "test.jsonl"},
        "model": {"layers": [*layers, {"type": "linear", "units": 2}], "loss": "cross_entropy"},
        "train": {"batch": 32, "grain": 2, "steps": 1},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    (folder / "job.toml").write_text(tomli_w.dumps(job))
    return load_job(folder / "job.toml", overrides)


@pytest.mark.parametrize(("length", "rows"), [(30, 32), (120, 8), (3000, 2)])
def test_long_held_out_sequences_are_taken_by_tokens_and_counted(tmp_path, length, rows):
    training = prepare(job := sequences_job(tmp_path, test_length=length))
    fit, peak, _ = plan_memory(training, Load.whole(job))
    executor = executor_of(training)
    executor.train(from_batch(training, 0, Span(0, 16)))
    executor.evaluate(from_split(training, "test", Span(0, 16)))
    taken = sum(slot.nbytes for slot in executor._passes._arena._slots.values())
    assert peak.total < Footprint(training, Load.whole(job)).rough_peak()
    assert fit == Fit() and 4 * 256 * length * rows <= taken <= peak.activations < 30e6
    passes = executor.predict(training.data["test"], ReadOut(lambda output: [output], False))
    assert {len(chosen) for chosen, _ in passes} == {rows}


def test_only_a_job_with_memory_to_spare_goes_unplanned(tmp_path, monkeypatch):
    training = prepare(job := load_job(deep_job(tmp_path, positions=512, batch=7, grain=1)))
    load = Load.whole(job)
    with monkeypatch.context() as patch:
        patch.delattr(memory, "plan_memory")
        assert fitted(training, load).fit == Fit()
    total = plan_memory(training, load).peak.total
    monkeypatch.setattr(memory, "granted_memory", lambda: total - 10**6)
    assert fitted(training, load).fit != Fit()


def test_a_limit_is_refused_for_a_held_out_grain_that_does_not_fit(tmp_path):
    job = sequences_job(tmp_path, "cluster.memory=150MB", "train.grain=16")
    with pytest.raises(JobError, match=r"needs about.*a smaller train\.grain"):
        plan_memory(prepare(job), Load.whole(job))


def test_check_refuses_sequences_on_a_gpu(tmp_path):
    sequences_job(tmp_path, test_length=30)
    with pytest.raises(JobError, match=r"cluster\.device.*run only on the CPU"):
        check(tmp_path / "job.toml", ["cluster.device=gpu(0)"])


def test_a_limit_that_is_a_number_is_shown_a_unit(tmp_path):
    with pytest.raises(JobError, match=r'cluster\.memory.*not 2\. Write, say, "2GB"'):
        table_job(tmp_path, 10, "cluster.memory=2")


@pytest.mark.parametrize(
    ("workers", "limit", "end"),
    [
        (1, 100, "libraries take. Raise it."),
        (4, 100, "libraries take. Raise it."),
        (4, 150, "Raise it, or use fewer workers on this machine."),
    ],
)
def test_no_smaller_model_is_advised_if_the_processes_do_not_fit(tmp_path, workers, limit, end):
    job = table_job(tmp_path, 10, f"cluster.memory={limit}MB", f"cluster.workers={workers}")
    with pytest.raises(JobError) as refusal:
        plan_memory(prepare(job), Load.whole(job))
    assert str(refusal.value).endswith(end)


def test_the_graphs_of_a_deep_model_count_beyond_its_buffers(tmp_path):
    def processes(depth):
        job = load_job(deep_job(tmp_path, 2, 2, 1, depth=depth))
        return plan_memory(prepare(job), Load.whole(job)).peak.processes

    assert processes(51) - processes(1) > 50 * 2 * 16_000  # the bytes measured for a node
