"""The fine-tuning benchmark must give its peer the job's own work."""

import json
from argparse import Namespace

import numpy as np
import pytest
import tomli_w

from benchmarks.pretrained.__main__ import mean_step_ms
from benchmarks.pretrained.workloads import GROUPED, RANDOM, grouped_by_length, make_workload
from benchmarks.speed.race import Record
from tests.pretrained import tiny


def test_grouped_batches_have_every_example_and_little_padding():
    random = np.random.default_rng(0)
    tokens, batches = random.integers(5, 100, 960), random.permutation(960).reshape(120, 8)
    grouped = grouped_by_length(batches, tokens)
    assert sorted(grouped.ravel()) == list(range(960))
    assert tokens[grouped].max(1).mean() < 1.05 * tokens.mean()
    assert tokens[grouped[:8]].mean() == pytest.approx(tokens.mean(), rel=0.1)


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
    loss_of = peer._loss_function(theirs, arrays, Namespace(job=job, compiled=False))
    assert loss_of(arrays[RANDOM][0]).item() == pytest.approx(ours, abs=1e-4)
    assert sum(x.numel() for x in theirs.parameters() if x.requires_grad) == workload.parameters

    # A trainer whose time goes with its tokens gets one figure, whichever steps were timed.
    times = [{"wall": workload.tokens[rows].sum()} for rows in arrays[GROUPED]]
    record = Record(times, timed_steps=[(0, 1), (1, 2), (5, 6)])
    expected = [workload.tokens.mean() * tiny.BATCH] * 3
    assert mean_step_ms(workload, GROUPED, record) == pytest.approx(expected)
