"""`singa-py init` for pretrained models."""

import json
import tomllib

import numpy as np
import pytest
from PIL import Image

from singa_py.errors import JobError
from singa_py.job.sources.sources import load_source
from singa_py.job.spec.load import load_job
from singa_py.job.tools import tuning_starter
from singa_py.job.tools.tuning_recipes import recipe_for, token_limit
from singa_py.launch.cli.commands import _init
from singa_py.pretrained.families import FAMILIES
from tests.pretrained import tiny_text

NAMES = ("body", "title", "team", "stars", "price", "reply")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, save in ("ENCODER", tiny_text.save_encoder), ("DECODER", tiny_text.save_decoder):
        monkeypatch.setattr(tuning_starter, name, str(save(tmp_path / name.lower())))
    rows = [
        ("good film", "bad", "ab"[n % 2], 1 + n % 5, n / 7, f"we will call you at {n}")
        for n in range(40)
    ]
    tiny_text.write_table(tmp_path / "a.csv", NAMES, *rows)


def init(line):
    """The job that the command writes into another folder, which must load from there."""
    with _init.make_context("init", [*line.split(), "-o", "jobs/job.toml"]) as context:
        _init.callback(**context.params)
        path = context.params["out"]
    load_source(load_job(path))
    return tomllib.loads(path.read_text())


@pytest.mark.parametrize(
    ("flags", "task", "model"),
    [
        ("--text body --target team", "classify", "encoder"),
        ("--text body --text title --target stars", "classify", "encoder"),
        ("--text body --target stars --task regress", "regress", "encoder"),
        ("--text body --target price", "regress", "encoder"),
        ("--text body --text reply", "embed", "encoder"),
        ("--text body --target reply", "generate", "decoder"),
        ("--text body --task generate", "generate", "decoder"),
        ("--text body --pretrained decoder", "generate", "decoder"),
        ("--text body --target team --pretrained decoder --time price", "classify", "decoder"),
    ],
)
def test_the_task_and_the_model_follow_the_data(flags, task, model):
    job = init(f"a.csv {flags}")
    assert job["model"]["task"] == task and job["model"]["pretrained"].endswith(f"/{model}")
    assert ("stratify" in job["data"]) == (task == "classify" and "--time" not in flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--text body", "--target"),
        ("--target team --pretrained encoder", "--text"),
        ("--text body --target reply --pretrained encoder", "holds free text"),
        ("--text bdy --target team", "the nearest is 'body'"),
        ("--text body --task generate --pretrained encoder", "cannot generate"),
        ("--text body --target team --target stars", "--target once"),
        ("--text body --target team --pretrained ./absent", "is no folder"),
    ],
)
def test_nothing_is_written_for_bad_flags(tmp_path, flags, message):
    with pytest.raises(JobError, match=message):
        init(f"a.csv {flags}")
    assert not (tmp_path / "jobs").exists()


@pytest.mark.parametrize(
    ("data", "side", "task", "resize"),
    [("pictures", 32, "classify", 96), ("b.csv --target size", 100, "regress", None)],
)
def test_only_small_pictures_get_another_size(tmp_path, data, side, task, resize):
    (model := tmp_path / "resnet").mkdir()
    (model / "config.json").write_text('{"model_type": "resnet"}')
    (model / "preprocessor_config.json").write_text(json.dumps({"size": 128}))
    paths = [f"pictures/{n % 2}/{n}.png" for n in range(14)]
    for path in map(tmp_path.joinpath, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (side, side)).save(path)
    rows = [(path, n / 3) for n, path in enumerate(paths)]
    tiny_text.write_table(tmp_path / "b.csv", ("file", "size"), *rows)
    job = init(f"{data} --pretrained resnet")
    assert (job["model"]["task"], job["data"].get("resize")) == (task, resize)
    assert job["data"]["flip"] and "crop" not in job["data"]


@pytest.mark.parametrize("examples", [80, 800, 9_000, 90_000])
@pytest.mark.parametrize(("task", "classes"), [("classify", 2), ("classify", 77), ("generate", 0)])
def test_any_size_gets_enough_steps_and_few_passes_over_much_data(examples, task, classes):
    family = FAMILIES["bert" if classes else "llama"]()
    recipe = recipe_for(
        family, {"hidden_size": 576, "num_hidden_layers": 30}, task, examples, classes
    )
    epochs = recipe.train["epochs"]
    steps = epochs * -(-examples // recipe.train["batch"])
    assert steps >= 30 and epochs * examples <= 200_000
    assert 0 < recipe.updater["schedule"]["warmup"] <= steps / 10
    assert ("lora" in recipe.model) == (task == "generate")


@pytest.mark.parametrize(
    ("examples", "classes", "epochs", "smoothing"),
    [(80, 2, 6, 0.3), (240, 2, 3, 0.3), (800, 2, 3, 0.1), (80, 5, 12, 0.1), (9_000, 77, 5, None)],
)
def test_a_small_table_is_not_learned_too_surely(examples, classes, epochs, smoothing):
    recipe = recipe_for(FAMILIES["bert"](), {}, "classify", examples, classes)
    assert recipe.train["epochs"] == epochs
    assert recipe.model.get("loss", {}).get("label_smoothing") == smoothing


@pytest.mark.parametrize(
    ("usual", "longest", "limit"), [(20, 99, None), (20, 500, 256), (300, 500, 320)]
)
def test_only_a_few_long_texts_are_cut(usual, longest, limit):
    assert token_limit(np.array([usual] * 99 + [longest]), "classify") == limit
