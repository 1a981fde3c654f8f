"""piecewise_linear, scale and embedding_bag, against NumPy."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py import JobError


def outputs(folder, x, new, layers, width, **data):
    """The untrained model's tensors, and its outputs for `new`."""
    job = {
        "data": {"train": {"x": x, "y": np.zeros((len(x), width), np.float32)}, **data},
        "model": {"layers": layers, "loss": "mse"},
        "train": {"batch": 4, "steps": 1},
        "updater": {"type": "sgd", "lr": 0},
    }
    singa_py.train(job, folder / "run", threads=1)
    run = singa_py.load(folder / "run")
    found = run.predict(new).values
    if quantity := run._description.encoding.target:
        found = (found - quantity.shift) / quantity.scale
    return load_file(folder / "run/model.safetensors"), found


def test_an_embedding_is_straight_between_quantiles_and_level_beyond(tmp_path):
    skewed, tied = np.arange(41) ** 2, np.maximum(0, np.arange(41) - 25)
    x = np.column_stack([skewed, np.arange(41) % 2, tied]).astype(np.float32)
    new = np.array([[-5, 0, -1], [150, 1, 2], [400, 0, 7.5], [1e6, 1, 99]], np.float32)
    layers = [
        {"type": "piecewise_linear", "bins": 4, "units": 2, "std": 1},
        {"type": "scale", "initial": 0.5},
    ]
    tensors, found = outputs(tmp_path, x, new, layers, 7, normalize="none")
    expected = [new]
    for at, rises in zip((0, 2), tensors["0.weight"], strict=True):  # two values need none
        points = np.quantile(x[:, at], np.linspace(0, 1, 5))
        heights = np.vstack([[0, 0], np.cumsum(rises * (np.diff(points) > 0)[:, None], 0)])
        expected += [np.interp(new[:, at], points, own - own.mean()) for own in heights.T]
    np.testing.assert_allclose(found, np.column_stack(expected) / 2, atol=1e-5)


@pytest.mark.parametrize(("mode", "power"), [("sum", 0), ("sqrt", 0.5), ("mean", 1)])
@pytest.mark.parametrize("lengths", [(2, 2, 2, 2), (1, 4, 2, 3)])
def test_a_bag_combines_the_rows_of_its_ids(mode, power, lengths, tmp_path):
    bags = [[(3 * n + i) % 5 for i in range(length)] for n, length in enumerate(lengths)]
    is_ragged = len(set(lengths)) > 1
    columns = f"dict(x={bags if is_ragged else f'np.array({bags})'}, y=np.zeros((4, 3), 'f'))"
    code = f"import numpy as np\ndef make(root): return dict(train={columns})\n"
    (tmp_path / "data.py").write_text(code)
    job = {
        "data": {"python": f"{tmp_path}/data.py:make"},
        "model": {"layers": [{"type": "embedding_bag", "units": 3, "mode": mode}], "loss": "mse"},
        "train": {"batch": 4, "steps": 1},
        "updater": {"type": "sgd", "lr": 0},
    }
    singa_py.train(job, tmp_path / "run", threads=1)
    table = load_file(tmp_path / "run/model.safetensors")["0.weight"]
    new = bags if is_ragged else np.array(bags)
    found = singa_py.load(tmp_path / "run").predict({"x": new}).values
    np.testing.assert_allclose(found, [table[x].sum(0) / len(x) ** power for x in bags], atol=1e-6)


def test_pictures_have_no_numbers_to_embed(tmp_path):
    x, layers = np.ones((4, 3, 3), np.float32), [{"type": "flatten"}, {"type": "piecewise_linear"}]
    with pytest.raises(JobError, match=r"layers\[1\]: piecewise_linear is for"):
        outputs(tmp_path, x, x, layers, 9)
