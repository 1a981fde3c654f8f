"""The fine-tuning benchmark must give its peer the job's own work."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tomli_w

from benchmarks.pretrained.steps import on_threads, on_workers, ratios, times_of
from benchmarks.pretrained.workloads import (
    GROUPED,
    RANDOM,
    grouped_by_length,
    make_workload,
    typical,
)
from benchmarks.speed.race import Record
from benchmarks.speed.trainers import LOCAL, ZEROMQ
from tests.pretrained import tiny


def test_grouped_batches_have_every_example_and_little_padding():
    random = np.random.default_rng(0)
    tokens, batches = random.integers(5, 100, 960), random.permutation(960).reshape(120, 8)
    grouped = grouped_by_length(batches, tokens)
    assert sorted(grouped.ravel()) == list(range(960))
    assert tokens[grouped].max(1).mean() < 1.05 * tokens.mean()
    for order in batches, grouped:
        chosen = tokens[typical(order, tokens, np.ones_like(tokens))]
        assert chosen.max() == pytest.approx(tokens[order].max(1).mean(), rel=0.03)
        assert chosen.mean() == pytest.approx(tokens.mean(), rel=0.03)


def test_each_set_up_gets_its_own_steps_and_the_fastest_counts():
    shares = {RANDOM: 1.0, GROUPED: 0.5}
    workload = SimpleNamespace(job_file=Path(), peer_data=Path(), window=1, padded_shares=shares)
    times = {LOCAL: [100.0], ZEROMQ: [125.0]}
    for make, seconds in (on_threads, [0.8, 0.6, 0.2, 0.25]), (on_workers, [0.15, 0.3]):
        _, peer = make(workload, 2, True)
        lines = [{"step": n, "seconds": {"wall": x}} for n, x in enumerate(seconds * 3, 1)]
        times |= times_of(workload, peer, Record(lines=lines[3:]))
    assert times["transformers, random batches, compiled"] == pytest.approx([600] * 2)
    assert [*ratios(times).values()] == pytest.approx([6, 3, 2.4])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "task", "keys"),
    [
        ("bert", "classify", {}),
        ("llama", "generate", {"lora": {"rank": 2, "alpha": 4, "targets": ["q_proj"]}}),
    ],
)
def test_the_peer_has_our_parameters_and_our_first_loss(family, task, keys, tmp_path):
    pytest.importorskip("peft")
    from benchmarks.peers import transformers_peer as peer

    labels = {"id2label": {i: str(i) for i in range(3)}} if task == "classify" else {}
    model = tiny.save_model(tmp_path / "model", family, task, **labels)
    job = tiny.job_for(tmp_path, tiny.columns_for(family, task), model, task, **keys)
    job["train"] |= {"steps": 3, "log_every": 1}
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    workload = make_workload(tmp_path / "job.toml", tmp_path)
    tiny.train(job, tmp_path / "run")
    ours = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["loss"]

    arrays = dict(np.load(workload.peer_data))
    theirs = peer._model(job, arrays)
    loss = peer.Objective(theirs, arrays, job)(workload.ours.ids(0, 0, tiny.BATCH))
    assert loss.item() == pytest.approx(ours, abs=1e-4)
    assert sum(x.numel() for x in theirs.parameters() if x.requires_grad) == workload.parameters

    # A trainer whose time goes with its tokens gets one figure, whichever steps were timed.
    times = [{"wall": workload.tokens[workload.ours.ids(x, 0, tiny.BATCH)].sum()} for x in (0, 5)]
    record = Record(times, timed_steps=[(0, 1), (5, 6)])
    found = times_of(workload, on_threads(workload, 1, False)[0], record)
    assert found[LOCAL] == pytest.approx([workload.tokens.mean() * tiny.BATCH] * 2)
