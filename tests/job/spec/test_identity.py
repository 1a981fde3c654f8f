import tomllib

import pytest
import tomli_w

from singa_py.job.spec.identity import identity, resolved
from tests.job.jobs import load


def record(job, steps=10, grain=2, train="aa"):
    return resolved(job, steps=steps, grain=grain, fingerprints={"train": train, "init_from": "bb"})


def test_the_record_loads_as_the_same_job_from_another_folder(tmp_path):
    first = record(load(tmp_path, "model.init_from=start.safetensors"))
    text = tomli_w.dumps(first)
    assert tomllib.loads(text) == first
    (tmp_path / "run").mkdir()
    job = load(tmp_path / "run", text=text)
    assert record(job) == first
    assert (job.train.steps, job.train.grain) == (10, 2)
    assert job.data.path(job.data.train) == tmp_path / "train.csv"


@pytest.mark.parametrize(
    "override",
    [
        "cluster.workers=3",
        "data.root=/elsewhere",
        "data.train={x='x', y='y'}",
        "data.target=label",
        "model.init_from=moved.safetensors",
        "train.epochs=9",
        "train.eval_every=1",
        "train.checkpoint_every=1",
        "train.log_every=1",
        "train.shuffle=true",
        "updater.weight_decay=0",
    ],
)
def test_what_cannot_change_the_result_is_left_out(tmp_path, override):
    assert identity(record(load(tmp_path, override))) == identity(record(load(tmp_path)))


@pytest.mark.parametrize(
    ("overrides", "options", "changed"),
    [
        (["seed=1"], {}, {"seed": 1}),
        (["data.normalize=none"], {}, {"data.normalize": "none"}),
        (["model.layers.2.units=3"], {}, {"model.layers[2].units": 3}),
        (["model.fast_algorithms=true"], {}, {"model.fast_algorithms": True}),
        (["updater.lr=0.5"], {}, {"updater.lr": 0.5}),
        ([], {"steps": 11, "grain": 4}, {"train.steps": 11, "train.grain": 4}),
        ([], {"train": "cc"}, {"fingerprints.train": "cc"}),
    ],
)
def test_the_rest_is_named_by_its_dotted_key(tmp_path, overrides, options, changed):
    before = identity(record(load(tmp_path)))
    after = identity(record(load(tmp_path, *overrides), **options))
    assert {key: value for key, value in after.items() if before[key] != value} == changed


def test_a_key_that_is_newer_than_a_stored_run_counts_as_its_default(tmp_path):
    older = record(load(tmp_path))
    del older["train"]["shuffle"], older["model"]["layers"][0]["lr_scale"]
    assert identity(older) == identity(record(load(tmp_path)))
