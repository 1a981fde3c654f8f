"""Models and data sets written in Python, and `singa_py.train`."""

import json
import signal
import textwrap
import threading

import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError, RunError
from tests.reference import normal

PREAMBLE = """\
import numpy as np
from singa_py import graph as g, nn
from singa_py.tensor import SelectTensor, Transformer

def load(root, count=23):
    ids = np.arange(count * 3).reshape(count, 3) ** 2 % 11
    columns = {"ids": ids, "size": ids.sum(1) / 7, "label": ids[:, 0] % 3, "row": [*range(count)]}
    return {"train": columns, "test": columns, "facts": {"words": 11}}
"""
FIRST_LINE = PREAMBLE.count("\n") + 1

EVERYTHING = """\
def model(batch, scope):
    words = scope.table("words", [scope.facts["words"], 4], nn.Normal(), sparse=True)
    dense = scope.table("dense", [11, 4], nn.Normal())
    size = scope.input(SelectTensor("size", transformer=Transformer().log1p()))
    rows = [g.embedding(table, scope.ids("ids")) for table in (words, dense, words, dense)]
    x = scope.dropout(g.tanh(rows[0] * rows[1] + rows[2] - rows[3]), 0.25) * size
    x = g.linear(x, scope.parameter("dense", [11, 4], nn.Normal()))
    NORM
    scores, labels = nn.Linear(3, name="out")(scope, g.reshape(x, [33])), scope.ids("label")
    return {"loss": g.cross_entropy(scores, labels), "accuracy": g.is_correct(scores, labels)}
"""


@pytest.fixture
def train(tmp_path):
    runs = iter(range(99))

    def train(source, out=None, workers=None, data=None, **model):
        (tmp_path / "code.py").write_text(PREAMBLE + textwrap.dedent(source))
        job = {
            "data": {"python": f"{tmp_path}/code.py:load", **(data or {})},
            "model": {"python": f"{tmp_path}/code.py:model", **model},
            "train": {"batch": 14, "grain": 4, "epochs": 3, "shuffle": False},
            "updater": {"type": "adam", "lr": 0.05, "clip_norm": 0.1},
        }
        return singa_py.train(job, tmp_path / (out or f"run{next(runs)}"), workers=workers)

    return train


@pytest.mark.parametrize("norm", ["", "x = nn.BatchNorm(name='norm')(scope, x)"])
def test_a_static_model_gets_the_bits_of_eager_evaluation_on_any_layout(train, norm):
    source = EVERYTHING.replace("NORM", norm)
    eager = train(source)
    assert train(source, static=True) == eager
    assert train(source, static=True, workers=5) == eager  # one stands by, and two in a short batch


def test_a_graph_for_each_example_with_its_own_dropout(train):
    source = """\
    def model(batch, scope, p):
        w, losses = scope.parameter("w", [300], nn.Constant(1)), []
        for example, row in enumerate(batch["row"]):
            x = w
            for _ in range(row % 3):
                x = scope.dropout(x, p, example=example)
            losses.append(g.mean(x))
        return losses
    """
    kept, dropped = train(source, options={"p": 0}), train(source, options={"p": 0.5})
    # Adam moves each weight by about its rate in each of six steps.
    assert kept["test"]["loss"] == pytest.approx(0.7, abs=1e-3)
    assert 0.705 < dropped["test"]["loss"] < 0.75
    assert train(source, options={"p": 0.5}, workers=2) == dropped


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("noise", ["np.random.rand()", "next(calls)"])
def test_a_model_that_cannot_be_repeated_is_refused(train, tmp_path, noise, static):
    source = f"""\
    calls = iter(range(1, 99))
    def model(batch, scope):
        return scope.parameter("w", [1], nn.Constant(1)) * scope.input("size") * {noise}
    """
    with pytest.raises(JobError, match="different results when computed twice"):
        train(source, static=static)
    assert not (tmp_path / "run0").exists()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "return w + scope.input('ids')",
            rf"code\.py, line {FIRST_LINE + 2}: ValueError: add of \(2,\)",
        ),
        ("return (", rf"line {FIRST_LINE + 2}: SyntaxError"),
        ("return 1.0", "an Expression or a list of them"),
        ("return {'cost': w}", "with no 'loss'"),
        ("return w * scope.input('sizes')", "no array column 'sizes'"),
        (
            "return g.cross_entropy(w * scope.input('size'), scope.ids('label'))",
            "the id 2, outside 0 to 1",
        ),
        ("return g.cross_entropy(w, scope.ids('size'))", "does not hold whole numbers"),
        ("return nn.Linear(3)(scope, w)", "needs a name"),
        ("return nn.Linear(3, name='a')(w)", r"as layer\(scope, x\)"),
        ("return nn.Linear(3, name='a', lr_scale=-1)(scope, w)", "at least 0"),
        ("return {'loss': w, 'step': w}", "cannot be named 'step'"),
        ("return w if scope.training else {'loss': w, 'hits': w}", "Return the same keys"),
        ("return scope.parameter('w', [3], nn.Constant())", r"has shape \(2,\), not \(3,\)"),
        (
            "return g.current_graph().add_lookup(scope.table('t', [2], nn.Normal()), 2)",
            "IndexError: lookup of row 2",
        ),
    ],
)
def test_a_mistake_in_a_model_is_one_message(train, body, message):
    head = "def model(batch, scope):\n    w = scope.parameter('w', [2], nn.Constant())\n"
    with pytest.raises(JobError, match=rf"\.python: .*{message}"):
        train(f"{head}    {body}\n")


def test_a_static_model_cannot_freeze_its_first_batch_into_the_plan(train):
    with pytest.raises(JobError, match="a static model is called once"):
        train("def model(batch, scope):\n    return batch['size']\n", static=True)


@pytest.mark.parametrize(
    "frozen_in",
    [
        "1 / x.dim.batch",
        "float(g.current_graph().get_value(x).max())",
        "1 if scope.training else x.dim.batch",
    ],
)
def test_a_static_model_that_depends_on_its_examples_is_refused(train, frozen_in):
    source = f"""\
    def model(batch, scope):
        x = scope.input("size")
        return scope.parameter("w", [1], nn.Constant(1)) * x * ({frozen_in})
    """
    with pytest.raises(JobError, match=r"cannot be captured once\. Remove model\.static"):
        train(source, static=True)


@pytest.mark.parametrize(
    "change",
    [
        "x + g.embedding(table, [[1, 1, 2]])",
        "x if scope.training else x - g.mean_batch(x)",
    ],
)
@pytest.mark.parametrize("sparse", [False, True])
def test_static_models_that_must_go_a_grain_at_a_time(train, change, sparse):
    source = f"""\
    def model(batch, scope):
        table = scope.table("t", [11, 4], nn.Normal(), sparse={sparse})
        x = g.embedding(table, scope.ids("ids"))
        g.current_graph().get_value(x)
        return g.square({change})
    """
    assert train(source, static=True) == train(source)


def test_a_parameter_that_only_later_examples_ask_for_names_the_step(train):
    source = """\
    def model(batch, scope):
        return scope.parameter("late" if 20 in batch["row"] else "w", [1], nn.Constant())
    """
    with pytest.raises(RunError, match=r"^step 2: .* the parameter 'late' is new"):
        train(source)


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("[1, 2]", "returned a list"),
        ("{'train': {'a': [1]}, 'dev': {'a': [1]}}", r"the keys \['train', 'dev'\]"),
        ("{'train': {'a': [1], 'b': [1, 2]}}", "the columns have lengths"),
        ("{'train': {'a': [{1}]}}", "holds a set, which has no fingerprint"),
        ("{'train': {'a': np.array([1, 1e39])}}", "row 1 of the column 'a' is not finite"),
        ("{'train': {'a': [1]}, 'test': {'b': [1]}}", "the same columns"),
        ("open(root / 'absent')", rf"line {FIRST_LINE + 1}: FileNotFoundError"),
    ],
)
def test_a_mistake_in_a_data_set_is_one_message(train, returned, message):
    with pytest.raises(JobError, match=rf"data\.python.*{message}"):
        train(f"def load(root):\n    return {returned}\n")


def test_changed_code_or_data_is_another_job(train):
    source = "def model(batch, scope):\n    return scope.parameter('w', [1], nn.Constant())\n"
    assert train(source, "run") == train(source, "run", data={"options": {"count": 23}})
    with pytest.raises(JobError, match=r"fingerprints\.model"):
        train(source.replace("Constant()", "Constant(1)"), "run")
    with pytest.raises(JobError, match=r"fingerprints\.train"):
        train(source, "run", data={"options": {"count": 22}})


def overfitting_job(**train):
    """Training aims past the validation set's targets, so the best model is on the way."""
    x = normal(0, 40, 1)
    return {
        "data": {
            "train": {"x": x, "y": 3 * x},
            "validation": {"x": x, "y": 2 * x},
            "test": {"x": x, "y": -x},
        },
        "model": {
            "layers": [{"type": "linear", "units": 1}, {"type": "batch_norm"}],
            "loss": "mse",
        },
        "train": {"batch": 16, **train},
        "updater": {"type": "adam", "lr": 0.05},
    }


def test_early_stopping_keeps_the_best_model_whatever_else_is_evaluated(tmp_path):
    rule = {"every": 4, "patience": 3}
    result = singa_py.train(overfitting_job(steps=99, early_stopping=rule), tmp_path / "a")
    lines = map(json.loads, (tmp_path / "a/metrics.jsonl").read_text().splitlines())
    losses = {line["step"]: line["validation"]["loss"] for line in lines}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(4, best + 13, 4))
    assert (result["best_step"], result["steps"]) == (best, best + 12)
    at_best = singa_py.train(overfitting_job(steps=best), tmp_path / "b")
    assert result == at_best | {"best_step": best, "steps": best + 12}

    busier = overfitting_job(steps=99, early_stopping=rule, eval_every=3, checkpoint_every=5)
    assert singa_py.train(busier, tmp_path / "c", workers=2, servers=2) == result
    assert singa_py.train(busier, tmp_path / "c") == result
    max((tmp_path / "c/checkpoints").iterdir()).unlink()  # resumes from after the best step
    assert singa_py.train(busier, tmp_path / "c") == result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda job: job["train"]["early_stopping"].update(metric="mae"), "fall or rise"),
        (lambda job: job["data"].pop("validation"), "needs a validation set"),
        (
            lambda job: job["train"]["early_stopping"].update(metric="accuracy"),
            r"Use one of \['loss', 'rmse'\]",
        ),
        (
            lambda job: job["data"]["train"].update(x=[[1], [2, 3]]),
            r"data\.train\.x: this is not an array",
        ),
        (lambda job: job["model"].update(loss=print), "model.loss: a job holds plain data"),
    ],
)
def test_bad_jobs_raise(tmp_path, change, message):
    job = overfitting_job(steps=9, early_stopping={})
    change(job)
    with pytest.raises(JobError, match=message):
        singa_py.train(job, tmp_path)


def test_train_leaves_a_programs_signal_handlers_and_runs_on_any_thread(tmp_path):
    handler, results = signal.getsignal(signal.SIGINT), []
    job = overfitting_job(steps=3)
    thread = threading.Thread(target=lambda: results.append(singa_py.train(job, tmp_path / "a")))
    thread.start()
    thread.join()
    assert results == [singa_py.train(job, tmp_path / "b")]
    assert signal.getsignal(signal.SIGINT) is handler
    assert set(load_file(tmp_path / "b/model.safetensors")) >= {"0.weight", "1.running_var"}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_frozen_use_of_a_trained_table_is_a_stopped_gradient(train, static, sparse):
    source = """\
    from singa_py.graph.ops.nn.custom_gradients import stop_gradient
    def model(batch, scope, stop, sparse):
        def rows(frozen):
            table = scope.child("t", frozen=frozen).table("w", [11, 4], nn.Normal(), sparse)
            return g.embedding(table, scope.ids("ids"))
        first = stop_gradient(rows(False)) if stop else rows(True)
        return g.square(first * 3 + g.tanh(rows(False)))
    """
    ours, expected = (
        train(source, static=static, options={"stop": stop, "sparse": sparse})
        for stop in (False, True)
    )
    assert ours == expected


def test_a_parameter_that_only_later_examples_unfreeze_is_refused(train):
    source = """\
    def model(batch, scope):
        late = scope.child("late", frozen=20 not in batch["row"])
        return scope.parameter("w", [1], nn.Normal()) * late.parameter("w", [1], nn.Normal())
    """
    with pytest.raises(RunError, match=r"'late\.w' was only frozen in the first call"):
        train(source)


def test_no_metric_is_overwritten_by_a_figure_beside_it(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "".join(f"{i % 7},c{i % 6}\n" for i in range(60)))
    (tmp_path / "m.py").write_text(
        "from singa_py import graph as g, nn\n"
        "def model(batch, scope, name):\n"
        "    scores = nn.Linear(6, name='out')(scope, scope.input('x'))\n"
        "    loss = g.cross_entropy(scores, scope.ids('y'))\n"
        "    return {'loss': loss, name: loss, 'output': scores}\n"
    )
    table = str(tmp_path / "t.csv")

    def run(name):
        job = {
            "data": {"train": table, "validation": table, "test": table},
            "model": {"python": f"{tmp_path}/m.py:model", "options": {"name": name}},
            "train": {"batch": 20, "steps": 2},
            "updater": {"type": "sgd", "lr": 0.1},
        }
        return singa_py.train(job, tmp_path / name)

    names = {*run("mine")["test"], *singa_py.load(tmp_path / "mine").evaluate()}
    names |= json.loads((tmp_path / "mine/metrics.jsonl").read_text()).keys()
    assert names > {"worker_seconds", "notes", "auc", "count"}
    # Released models could use these names.
    allowed = {name for name in names if name.startswith("baseline_")} - {"baseline_accuracy"}
    assert "baseline_auc" in allowed
    for name in allowed:
        run(name)
        found = singa_py.load(tmp_path / name).evaluate()
        assert found[name] == found["loss"]
    for name in names - allowed - {"loss", "mine"}:
        with pytest.raises(JobError, match=f"a metric cannot be named '{name}'"):
            run(name)
