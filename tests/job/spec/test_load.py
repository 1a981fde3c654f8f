import tomllib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import singa_py
from singa_py.errors import JobError
from singa_py.job.spec.load import job_from_dict, load_job
from singa_py.job.spec.schema import Cluster, default_grain
from tests.job.jobs import JOB, load


def test_defaults(tmp_path):
    job = load(tmp_path, text="\ufeff" + JOB.replace("\n", "\r\n"))
    assert (job.seed, job.data.target, job.data.normalize) == (0, -1, "standard")
    assert (job.train.shuffle, job.train.grain) == (True, None)
    assert job.cluster == Cluster(workers=None, servers=0, threads=None, timeout=1800)


@pytest.mark.parametrize(
    ("model", "is_default"),
    [
        ("python = 'model.py:net'", False),
        ("torch = 'model.py:Net'", True),
        ("pretrained = 'owner/name', task = 'classify'", True),
    ],
)
def test_only_models_from_other_libraries_have_fast_algorithms_by_default(
    tmp_path, model, is_default
):
    assert not load(tmp_path).model.fast_algorithms
    assert load(tmp_path, f"model={{{model}}}").model.fast_algorithms is is_default
    other = f"model.fast_algorithms={str(not is_default).lower()}"
    assert load(tmp_path, f"model={{{model}}}", other).model.fast_algorithms is not is_default


def test_paths_start_from_the_job_file(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    monkeypatch.chdir(tmp_path)
    job = load(Path("jobs"), "data.root=../data", "model.init_from=start.safetensors")
    assert job.data.path(job.data.train) == tmp_path / "data/train.csv"
    assert job.model.init_from == str(tmp_path / "jobs/start.safetensors")


def test_every_kind_of_path_key_is_made_absolute(tmp_path):
    model = 'model={ python = "net.py:build", init_from = ["a", "/b"] }'
    job = load(tmp_path, model, 'data={ python = "../make.py:rows" }', "train.snapshot=at{step}")
    assert job.model.python == f"{tmp_path}/net.py:build"
    assert job.model.init_from == (f"{tmp_path}/a", "/b")
    assert (job.data.python, job.data.root) == (f"{tmp_path.parent}/make.py:rows", str(tmp_path))
    assert job.train.snapshot == f"{tmp_path}/at{{step}}"


def test_the_paths_of_a_dict_start_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.csv").write_text("a,b\n" + "1,yes\n2,no\n" * 8)
    job = tomllib.loads(JOB)
    job["train"]["snapshot"] = "last"
    singa_py.train(job, "run", threads=1)
    assert Path("last").read_bytes() == Path("run/model.safetensors").read_bytes()
    job["model"]["init_from"], job["train"]["snapshot"] = "last", "later/{step}"
    singa_py.train(job, "served", threads=1, servers=1)
    assert Path("later/4").read_bytes() == Path("served/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("batch", "grain"), [(1, 1), (7, 1), (8, 2), (100, 16), (127, 16), (128, 32), (4096, 32)]
)
def test_default_grain(batch, grain):
    assert default_grain(batch) == grain


MISTAKES = [
    ("epochs", "epohcs", "train.epohcs: unknown key. Did you mean epochs?"),
    ("[train]", "[training]", "training: unknown key. Did you mean train?"),
    ("epochs = 2", "lr = 2", "train.lr: unknown key. It belongs in updater."),
    ("epochs = 2", "seed = 2", "train.seed: unknown key. It belongs at the top of the file"),
    ("epochs = 2", "worker = 2", "train.worker: unknown key. Did you mean workers, in cluster?"),
    (
        "lr =",
        "momentum = 0\nlr =",
        'updater.momentum: unknown key. It belongs to type "sgd", "nesterov" or',
    ),
    ("units = 2", "unit = 2", "model.layers[2].unit: unknown key. Did you mean units?"),
    ('"relu"', '"ReLU"', 'model.layers[1].type: "ReLU" is not known. Did you mean "relu"?'),
    ('type = "relu"', 'tpye = "relu"', "model.layers[1].tpye: unknown key. Did you mean type?"),
    ('type = "relu"', "", "model.layers[1].type: missing. Add it, as "),
    ('{ type = "relu" }', '"relu"', "model.layers[1]: must be a table whose type is "),
    ('"cosine"', '"cos"', 'updater.schedule.type: "cos" is not known. Did you mean "cosine"?'),
    ("cross_", "cross", 'model.loss: "crossentropy" is not known. Did you mean "cross_entropy"?'),
    ("batch = 8", 'batch = "8"', 'train.batch: must be a whole number, not "8".'),
    ("batch = 8", "batch = true", "train.batch: must be a whole number, not true."),
    ("batch = 8", "batch = 0", "train.batch: must be at least 1, not 0."),
    ("batch = 8", "", "train.batch: missing. Add it, as a whole number."),
    ("epochs = 2", "", "train.epochs: missing. Add it, or train.steps"),
    ("epochs = 2", "steps = 2\ngrain = 9", "train.grain: 9 is more than train.batch (8)"),
    ("0.01", "nan", "updater.lr: must be a finite number, not nan."),
    ("0.01", "inf", "updater.lr: must be a finite number, not inf."),
    ("[data]", f"seed = {2**63}\n[data]", "seed: is too large"),
    ("[data]", "[data]\nholdout = 1", "data.holdout: must be above 0 and below 1, not 1."),
    ("[data]", '[data]\nholdout = 0.5\ntest = "t"', "data.holdout: makes a test set, and so"),
    (
        '"train.csv"',
        "3",
        "data.train: must be a string in quotes or a list or a table with x, not 3.",
    ),
    ('"train.csv"', '{ y = "y" }', "data.train.x: missing."),
    ('"train.csv"', '{ x = "x", y = "y" }\ntarget = 0', "data.target: is for CSV files"),
    ('"train.csv"', r'"a\u0000"', "data.train: holds a NUL character."),
    ('"train.csv"', "train.csv", "not valid TOML: Invalid value (at line 2, column 9), in 'train"),
]


@pytest.mark.parametrize(("right", "wrong", "message"), MISTAKES)
def test_a_mistake_is_named_with_its_file_key_and_cure(tmp_path, right, wrong, message):
    with pytest.raises(JobError) as caught:
        load(tmp_path, text=JOB.replace(right, wrong))
    assert str(caught.value).startswith(f"{tmp_path / 'job.toml'}: {message}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"\x1f\x8b", "not UTF-8"),
        (b"#" * (2**20 + 1), "over 1 MiB"),
        (b"a = " + b"[" * 5000, "nest deeper than the limit of 100"),
    ],
    ids=["missing", "binary", "long", "deep"],
)
def test_what_is_no_job_file(tmp_path, content, message):
    if content:
        (tmp_path / "job").write_bytes(content)
    with pytest.raises(JobError, match=message):
        load_job(tmp_path / "job")


def test_overrides_apply_in_turn(tmp_path):
    job = load(
        tmp_path,
        f"seed={2**63 - 1}",
        "model.layers.0.units=5",
        "model.layers[-1].units = 6",
        "cluster.workers=2",
        "cluster.workers=3",
        "data.root=a=b c",
        'data.train={ x = "x", y = "y" }',
        'data.test={ x = "x", y = "y" }',
        "train.shuffle=false",
    )
    assert (job.model.layers[0].units, job.model.layers[2].units) == (5, 6)
    assert (job.seed, job.cluster.workers, job.train.shuffle) == (2**63 - 1, 3, False)
    assert (job.data.root, job.data.test.y) == (str(tmp_path / "a=b c"), "y")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch", "--set train.batch: write KEY=VALUE"),
        ("train..batch=1", "--set train..batch=1: write KEY=VALUE"),
        ("model.layers.3.p=1", "--set model.layers.3.p=1: model.layers is a list of 3 item(s)"),
        ("train.batch.size=1", "--set train.batch.size=1: train.batch is a single value"),
        ("data.test={x=a}", "--set data.test={x=a}: the value is not valid TOML"),
        ("trian.batch=1", "trian (from --set): unknown key. Did you mean train?"),
        ("model.layers.-1.units=many", "model.layers[2].units (from --set): must be a whole"),
        ("data.test={}", "data.test.x (from --set): missing."),
        ("model.layers=[]", "model.layers (from --set): must have at least 1 item(s), not 0."),
    ],
)
def test_a_bad_override_is_blamed(tmp_path, override, message):
    with pytest.raises(JobError) as caught:
        load(tmp_path, override)
    assert str(caught.value).startswith(f"{tmp_path / 'job.toml'}: {message}")


TOML_VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text() | st.dates(),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["type", "x", ""]), inner),
    max_leaves=4,
)


@pytest.mark.parametrize(
    ("table", "key"),
    [("data", "test"), ("data", "root"), ("model", "layers"), ("updater", "schedule")],
)
@given(value=TOML_VALUES)
def test_any_value_loads_or_is_refused_by_its_key(table, key, value):
    job = tomllib.loads(JOB)
    job[table][key] = value
    try:
        job_from_dict(job, Path("job.toml"))
    except JobError as error:
        # A rule between all the splits blames their table.
        assert str(error).startswith((f"job.toml: {table}.{key}", "job.toml: data: some splits"))
