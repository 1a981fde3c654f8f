"""A mean and a deviation for each channel, given in the job."""

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

import singa_py
from singa_py.data.feed import Feed
from singa_py.errors import JobError
from singa_py.export.model import onnx_model
from singa_py.job.building.training import prepare
from singa_py.job.spec.load import load_job
from tests.nn.small_jobs import layer, write_job

MEAN, STD = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])
KEYS = [f"data.mean={MEAN.tolist()}", f"data.std={STD.tolist()}"]
BYTES = np.random.default_rng(0).integers(0, 256, (8, 3, 3, 3), np.uint8)
ENDING = [layer("flatten"), layer("linear", units=2)]


def training(folder, x, layers, *keys):
    return prepare(load_job(write_job(folder, x, None, layers, "cross_entropy"), keys))


@pytest.mark.parametrize(("kind", "unit"), [("unit", 255), ("fixed", 1)])
@pytest.mark.parametrize(
    ("x", "layers", "along"),
    [
        (BYTES, ENDING, (3, 1, 1)),
        (BYTES[:, 0, 0], ENDING, (3,)),
        (BYTES[:, 0], [layer("gru", units=2, last=True)], (3,)),
        (BYTES[:, 0], [layer("conv1d", filters=2, kernel=1), *ENDING], (3, 1)),
    ],
    ids=["images", "vectors", "sequences", "signals"],
)
def test_each_channel_has_its_own(tmp_path, x, layers, along, kind, unit):
    found = training(tmp_path, x, layers, f"data.normalize={kind}", *KEYS)
    inputs = Feed(found.data["test"], np.arange(8), 8).floats("x")
    expected = (x / unit - MEAN.reshape(along)) / STD.reshape(along)
    np.testing.assert_allclose(inputs.reshape(x.shape), expected, rtol=1e-6, atol=1e-6)
    assert any("x holds bytes" in line for line in found.remarks) == (kind == "fixed")


def test_a_run_keeps_them_for_predict_and_export(tmp_path):
    data = {"train": {"x": BYTES, "y": np.arange(8) % 2}, "normalize": "unit"}
    job = {
        "data": data | {"mean": MEAN.tolist(), "std": 0.25},
        "model": {"layers": ENDING, "loss": "cross_entropy"},
        "train": {"batch": 4, "steps": 2},
        "updater": {"type": "sgd", "lr": 0.1},
    }
    singa_py.train(job, tmp_path)
    run = singa_py.load(tmp_path)
    inputs = ((BYTES / 255 - MEAN[:, None, None]) / 0.25).reshape(8, -1)
    weights = load_file(tmp_path / "model.safetensors")
    powers = np.exp(inputs @ weights["1.weight"].T + weights["1.bias"])
    session = onnxruntime.InferenceSession(onnx_model(run).SerializeToString())
    for found in run.predict(BYTES).probabilities, session.run(None, {"x": np.float32(BYTES)})[0]:
        np.testing.assert_allclose(found, powers / powers.sum(1, keepdims=True), atol=1e-5)
    with pytest.raises(JobError, match=r"data\.mean"):
        singa_py.train(job | {"data": job["data"] | {"mean": [0.5, 0.5, 0.5]}}, tmp_path)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["data.mean=[1, 2]"], r"mean .*: has 2 value\(s\), but x has 3 channel"),
        (["data.std=[1]"], r"std .*: has 1 value\(s\)"),
        ([KEYS[0], "data.std=[1, 2]"], "std .*: has another length than data.mean"),
        (["data.std=[1, 0, 1]"], "std .*: at value 1, the inputs would be divided by 0"),
        (["data.mean=[1, 1e39, 1]"], "mean .*: is too large"),
        ([KEYS[0], "data.std=std.bin"], "a file and a list"),
        ([KEYS[0], "data.normalize=standard"], 'needs data.normalize = "fixed" or "unit"'),
    ],
)
def test_lists_that_do_not_fit_are_refused(tmp_path, keys, message):
    with pytest.raises(JobError, match=message):
        training(tmp_path, BYTES, ENDING, "data.normalize=unit", *keys)
