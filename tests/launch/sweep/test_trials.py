import pytest

from singa_py.errors import JobError
from singa_py.launch.cli.commands import EXAMPLE_JOB
from singa_py.launch.specs import SweepSpec
from singa_py.launch.sweep.scores import halving_shares
from singa_py.launch.sweep.trials import settings_of, split_values


def settings(*tries, overrides=(), **flags):
    spec = SweepSpec(str(EXAMPLE_JOB), list(overrides), "unused", list(tries), **flags)
    return settings_of(spec, EXAMPLE_JOB.read_text())


def names(*tries, **flags):
    return [trial.name for setting in settings(*tries, **flags) for trial in setting.trials]


@pytest.mark.parametrize(
    ("listed", "values"),
    [
        ("0.1, 1e-2", ["0.1", "1e-2"]),
        ("adam,sgd", ["adam", "sgd"]),
        ("[0.9, 0.99],[0.9,0.95]", ["[0.9, 0.99]", "[0.9,0.95]"]),
        (
            '{type="step",step_size=2},{type="cosine"}',
            ['{type="step",step_size=2}', '{type="cosine"}'],
        ),
        ('",",";"', ['","', '";"']),
    ],
)
def test_values_are_split_at_the_outer_commas(listed, values):
    assert split_values(listed) == values


def test_folders_are_named_after_values_seeds_and_folds():
    assert names("model.layers[0].units=8", seeds=2, folds=2) == [
        "model.layers.0.units=8,fold=1of2",
        "model.layers.0.units=8,fold=2of2",
        "model.layers.0.units=8,seed=2,fold=1of2",
        "model.layers.0.units=8,seed=2,fold=2of2",
    ]


def test_awkward_values_get_distinct_folders_inside_the_sweep():
    found = names(f"data.train=../a/b.csv,../a_b.csv,../A_b.csv,x@1.csv,{'y' * 300},{'y' * 301}")
    assert len({name.lower() for name in found}) == 6
    assert all(len(name) < 140 and not set(name) & set("/@") for name in found)


@pytest.mark.parametrize(
    ("tries", "flags", "message"),
    [
        (["updater.rate=1,2"], {}, "updater.rate"),
        (["updater.lr=0.1,fast"], {}, "updater.lr"),
        (["updater.lr"], {}, "KEY=VALUE"),
        (["updater.lr=0.1,"], {}, "empty"),
        (["updater.lr=0.1,1e-1"], {}, "twice"),
        (["updater.lr=1", "updater.lr=2"], {}, "twice"),
        (["updater.betas=[0.9,0.9"], {}, "not valid TOML"),
        (["cluster.workers=1,2"], {}, "never change"),
        (["seed=1,2"], {"seeds": 2}, "--seeds"),
        ([], {"seeds": 10**12}, "past the limit"),
        ([], {"folds": 2, "overrides": ["data.validation=v.csv"]}, "data.validation"),
        ([], {"seeds": 2, "overrides": ["train.snapshot=m.safetensors"]}, "every trial"),
    ],
)
def test_mistakes_are_refused(tries, flags, message):
    with pytest.raises(JobError, match=message):
        settings(*tries, **flags)


def test_values_that_only_clash_with_each_other_are_left_to_fail():
    found = settings("train.batch=8,64", "train.grain=8,32")
    assert [setting.job is not None for setting in found] == [True, False, True, True]


@pytest.mark.parametrize(
    ("count", "shares"), [(1, [1]), (2, [0.5, 1]), (4, [0.5, 1]), (12, [0.125, 0.25, 0.5, 1])]
)
def test_halving_doubles_the_length_in_each_round(count, shares):
    assert halving_shares(count) == shares


def test_epochs_that_would_lose_to_steps_are_refused():
    with pytest.raises(JobError, match="would have no effect"):
        settings("train.epochs=1,2", overrides=["train.steps=5"])
    assert len(settings("train.steps=1,2")) == 2
