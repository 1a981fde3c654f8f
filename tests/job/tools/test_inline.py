"""Functions that are defined inline: what is carried, what is refused, and the run's identity."""

import linecache
import re
import shutil
import sys
import textwrap
import traceback

import numpy as np
import pytest

import singa_py
from singa_py.graph.computation import separate_graph
from singa_py.job.tools.inline import values
from singa_py.launch.supervise import child

CARRIED = {
    "globals": "A, B = 2, [1.5, float('inf'), {'k': (None, b'x')}]\ndef f(): return A, B",
    "closures": """
        def make(n):
            def down(k): return k and n + down(k - 1)
            return down
        two, three = make(2), make(3)
        def f(): return two(4), three(4)""",
    "recursion": "def f(n=4): return n and n + f(n - 1)",
    "lambdas on one line": "g, h = (lambda x: x + 1), (lambda x: x + 2)\nf = lambda: (g(0), h(0))",
    "defaults": "n = 3\ndef f(a: int = n, *, b=[n]) -> int: return a, b\nn = 4",
    "decorators": """
        import functools
        def twice(g):
            @functools.wraps(g)
            def wrapper(*a): return 2 * g(*a)
            return wrapper
        @functools.cache
        @twice
        def g(x): return x
        f = functools.partial(g, 5)""",
    "arrays": """
        import numpy as np
        from numpy import maximum
        a, s, t = np.arange(6.0).reshape(2, 3).T, np.float32(0.1), np.array(["a", "bc"])
        def f(): return maximum(a, 1).tolist(), s, t.tolist(), np.random.default_rng(0).random()""",
    "submodules": "import xml.dom.minidom\ndef f(): return xml.dom.minidom.Node.TEXT_NODE",
    "library objects": """
        import collections, pathlib, re, types
        held = [collections.defaultdict(list, a=[1]), pathlib.Path("a"), re.compile("b"), range(3)]
        held += [types.SimpleNamespace(a=1), {"x", "y", "z"}, slice(1, 2), 1j]
        def f(): return held""",
    "layers": "from singa_py import nn\nlayer = nn.Linear(3, name='a')\ndef f(): return layer",
    "classes": """
        import functools
        class Base:
            scale = 2
            def __init__(self, n): self.n = n
            def __call__(self): return self.n * self.scale
        class Net(Base):
            def __call__(self): return super().__call__() + self.more + self.made(1).n + self.late
            @property
            def more(self): return 10
            @classmethod
            def made(cls, n): return cls(n)
            @functools.cached_property
            def late(self): return 100
        f = Net(4).__call__""",
    "records": """
        import dataclasses, enum, typing
        class Kind(enum.Enum):
            A = 1
            def twice(self): return 2 * self.value
        class Pair(typing.NamedTuple):
            a: int
            b: int = 2
            def total(self): return self.a + self.b
        @dataclasses.dataclass(frozen=True, slots=True)
        class Config:
            width: int = 3
            sizes: list = dataclasses.field(default_factory=list)
            def __post_init__(self): self.sizes.append(self.width)
        config, pair, kind = Config(5), Pair(1), Kind.A
        def f():
            wider = dataclasses.replace(config, width=6, sizes=[])
            return config.sizes, wider.sizes, Config().width, pair.total(), kind.twice()""",
}


def cell(source, name="cell"):
    """Runs the text as IPython does. With no name, its source is lost, as on standard input."""
    source, file, names = textwrap.dedent(source), f"<{name}>", {"__name__": "__main__"}
    if name:
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names


def written(function):
    writer = values.Writer()
    writer.write("model", function)
    return "\n".join(writer.lines)


@pytest.mark.parametrize("name", ["cell", ""])
@pytest.mark.parametrize("case", CARRIED)
def test_the_file_computes_what_the_function_does(case, name):
    function = cell(CARRIED[case], name)["f"]
    text, again = written(function), {"__name__": "again"}
    exec(text, again)
    assert again["model"]() == function()
    assert ("co_code" in text) == (not name)
    moved = "# a comment\n\n" + textwrap.dedent(CARRIED[case])
    assert written(cell(moved, name and "other cell")["f"]) == text


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("def f(): return 1", "1", "2"),
        ("def f(): return len(*dict(a=0))", "a=", "ab="),
        (
            "def f(n=1):\n if not n:\n  n += 1\n  n += 1\n return n",
            "\n  n += 1\n r",
            "\n n += 1\n r",
        ),
    ],
)
def test_a_source_that_was_edited_since_is_not_believed(source, old, new):
    function = cell(source)["f"]
    assert cell(source.replace(old, new))["f"]() != 1
    exec(written(function), again := {"__name__": "again"})
    assert again["model"]() == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "import threading\nlock = threading.Lock()\ndef g(): lock\ndef f(): g()",
            "uses 'g', which uses 'lock', which is or holds a lock.*Make it inside the function",
        ),
        ("rows = [(x for x in ())]\ndef f(): rows", "'rows', which is or holds a generator"),
        ("import numpy\nx = numpy.empty(1 << 29, 'u1')\ndef f(): x", "'x', .* past 256 MiB"),
        ("class M(type): ...\nclass A(metaclass=M): ...\ndef f(): A", "'A', .*metaclass is M"),
    ],
)
def test_what_cannot_be_carried_is_refused_by_name(source, message):
    with pytest.raises(singa_py.JobError, match=message):
        written(cell(source)["f"])


MODEL = """
    import numpy as np
    import inline_settings
    from singa_py import graph, nn
    rows = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")

    def data(root):
        return {"train": {"x": rows, "y": (rows[:, 0] > 0).astype("int64")}}

    def hidden(scope, x):
        return (x @ scope.parameter("w", (4, inline_settings.WIDTH), nn.Uniform(1))).tanh() * GAIN

    def model(batch, scope):
        out = hidden(scope, scope.input("x"))
        return {"loss": graph.cross_entropy(out, scope.ids("y")), "output": out}

    GAIN = 2.0
"""


@pytest.fixture
def names(tmp_path, monkeypatch):
    (tmp_path / "own").mkdir()
    (tmp_path / "own/inline_settings.py").write_text("WIDTH = 2")
    monkeypatch.syspath_prepend(tmp_path / "own")
    monkeypatch.setattr("singa_py.job.sources.imports._INSTALLED", set(sys.path[1:]))
    yield cell(MODEL)
    del sys.modules["inline_settings"]


def train(names, out, **keys):
    job = {"data": {"python": names["data"]}, "model": {"python": names["model"]}}
    job |= {"train": {"steps": 4, "batch": 16}, "updater": {"type": "sgd", "lr": 0.1}}
    return singa_py.train(job, out, threads=1, **keys)


def test_a_run_resumes_only_for_the_same_code_and_values(names, tmp_path):
    result = train(names, tmp_path / "run")
    assert train(cell("\n" + MODEL, "a new kernel"), tmp_path / "run") == result
    for edited in MODEL.replace("2.0", "3.0"), MODEL.replace("tanh", "relu"):
        with pytest.raises(singa_py.JobError, match=r"different job:\n  fingerprints\.model"):
            train(cell(edited), tmp_path / "run")
    names["inline_settings"].WIDTH = 3
    assert train(names, tmp_path / "wider")["digest"] != result["digest"]


def test_the_folder_alone_predicts_and_trains_again(names, tmp_path):
    result = train(names, tmp_path / "run")
    shutil.rmtree(tmp_path / "own")
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    assert singa_py.train(moved / "job.toml", tmp_path / "again", threads=1) == result
    assert len(singa_py.load(tmp_path / "again").predict(names["rows"]).values) == 64


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exception_keeps_the_users_frames(names, tmp_path, workers):
    with pytest.raises(singa_py.JobError) as caught:
        train(cell(MODEL.replace("* GAIN", "* (1 / 0)")), tmp_path / "run", workers=workers)
    first, *lines = str(caught.value).splitlines()
    assert first == "model.python: <cell>, line 11: ZeroDivisionError: division by zero"
    assert [line for line in lines if line.startswith("  File")] == [
        '  File "<cell>", line 14, in model',
        '  File "<cell>", line 11, in hidden',
    ]
    assert '    out = hidden(scope, scope.input("x"))' in lines
    if workers == 1:
        assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "hidden"


@pytest.mark.parametrize("method", ["__init__", "forward", "__getitem__"])
def test_a_module_and_a_dataset_keep_their_frames_too(tmp_path, method):
    torch = pytest.importorskip("torch")

    def check(name):
        if name == method:
            raise KeyError(name)

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(1, 1)
            check("__init__")

        def forward(self, x):
            return check("forward")

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return check("__getitem__") or (np.float32([index]), np.float32([index]))

    job = {"data": {"train": Rows()}, "model": {"torch": Net, "loss": "mse"}}
    job |= {"train": {"steps": 1, "batch": 4}, "updater": {"type": "sgd", "lr": 0.1}}
    with pytest.raises(singa_py.JobError, match="Traceback") as caught:
        singa_py.train(job, tmp_path / "run")
    assert re.findall(r'File ".*, in (\w+)', str(caught.value)) == [method, "check"]


def test_the_data_and_the_model_share_a_class(names, tmp_path):
    source = (
        MODEL
        + """
    import typing
    class Tag(typing.NamedTuple):
        number: int = 0
    plain_data, plain_model = data, model
    def data(root): return {"train": plain_data(root)["train"] | {"tag": [Tag()] * 64}}
    def model(batch, scope):
        assert isinstance(batch["tag"][0], Tag)
        return plain_model(batch, scope)
    """
    )
    assert train(cell(source), tmp_path / "run")["steps"] == 4


@pytest.mark.slow
def test_new_interpreters_give_the_same_bits(names, tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_can_fork", lambda: False)
    assert train(names, tmp_path / "two", workers=2) == train(names, tmp_path / "one")


def test_an_op_that_was_defined_inline_is_carried():
    source = """
        import numba
        from singa_py import graph
        @numba.njit
        def twice(x): return x + x
        def forward(out, x): out[0] = twice(x[0])
        def backward(x_gradient, gradient, out, x): x_gradient[0] = twice(gradient[0])
        double = graph.define_op("double", lambda shape: shape, forward, backward)
        def f(): return double(graph.current_graph().add_input(graph.Dim((1,)), [4.0]))"""
    exec(written(cell(source)["f"]), again := {"__name__": "again"})
    with separate_graph() as graph:
        assert np.ravel(graph.forward(again["model"]())).tolist() == [8.0]
