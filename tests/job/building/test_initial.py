"""Initial values from a chain of files."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from singa_py import JobError
from singa_py.data.formats.singa.protos import message
from singa_py.job.building.training import prepare
from singa_py.job.spec.load import load_job
from tests.nn.small_jobs import layer, prepared, trained, write_job
from tests.reference import assert_same_bits, normal

X = normal(0, 4, 2, 3, 3)


def job_of(folder, init_from, init="loaded"):
    def named(weight, bias):
        return {"weight": {"name": weight, "init": {"type": init}}, "bias": {"name": bias}}

    layers = [
        layer("conv2d", filters=5, kernel=3, tensors=named("w1", "b1")),
        layer("flatten"),
        layer("linear", units=2, tensors=named("w2", "b2")),
    ]
    start = {"init_from": init_from} if init_from else {}
    return write_job(folder, X, None, layers, "cross_entropy", **start)


def save_as_singa(path, **tensors):
    blobs = [{"shape": x.shape, "data": [x.tobytes()]} for x in tensors.values()]
    names = [f"0#{name}".encode() for name in tensors]
    stored = message("BlobProtos")(name=names, version=[6000] * len(names), blob=blobs)
    path.write_bytes(stored.SerializeToString())


def test_later_files_win_and_unknown_names_are_skipped(tmp_path):
    _, from_run = trained(job_of(tmp_path, None, "normal"))
    w1, b1, b2 = normal(1, 5, 18), normal(2, 5), normal(3, 2)
    save_as_singa(tmp_path / "step6000", w1=w1, b1=b1, b2=normal(4, 7), other=b1)
    save_file({"b2": b2}, tmp_path / "last")
    training = prepared(job_of(tmp_path, ["run", "step6000", "last"]))
    expected = {"w1": w1.reshape(5, 2, 3, 3), "b1": b1, "w2": from_run["w2"], "b2": b2}
    assert training.initial.keys() == expected.keys()
    for name, values in expected.items():
        assert_same_bits(training.initial[name], values)
    assert training.remarks[-2].endswith(
        f"2 tensor(s) from {tmp_path / 'step6000'}; the model has no ['other']"
    )


@pytest.mark.parametrize(
    ("init_from", "problem"),
    [
        (None, "no file here holds 'w1', which must be loaded"),
        (["part"], "no file here holds 'w2'"),
        ("part", "holds 'other', which the model lacks"),
        (["wide"], r"'w1' with shape \(5, 19\), but the model's has \(5, 2, 3, 3\)"),
        (["cut"], "cut off"),
        (["part", "foreign"], "gives the model nothing. It holds 'module.w1'"),
        (["part", "gone"], "cannot read .*gone"),
        (["."], "does not hold a singa-py run"),
    ],
)
def test_bad_files_are_named(tmp_path, init_from, problem):
    save_as_singa(tmp_path / "part", w1=normal(1, 5, 18), other=normal(2, 3))
    save_as_singa(tmp_path / "wide", w1=normal(1, 5, 19))
    save_file({"module.w1": normal(1, 5, 18)}, tmp_path / "foreign")
    (tmp_path / "cut").write_bytes((tmp_path / "part").read_bytes()[:-5])
    (tmp_path / "job").mkdir()
    job = job_of(tmp_path / "job", init_from and np.char.add("../", init_from).tolist())
    with pytest.raises(JobError, match=f"model.init_from: .*{problem}"):
        prepared(job)


def test_a_model_can_be_described_before_its_files_exist(tmp_path):
    training = prepare(load_job(job_of(tmp_path, ["later"]), []), may_lack_files=True)
    assert training.absent == [tmp_path / "later"]


def test_a_checkpoint_gives_its_model_with_the_rows_that_no_step_touched(tmp_path):
    ids = np.array([[1, 7], [3, 1], [0, 3], [7, 7]])
    table = layer("embedding", units=3, rows=12, sparse=True)
    layers = [table, layer("flatten"), layer("batch_norm"), layer("linear", units=2, frozen=True)]
    updater = {"type": "adam", "lr": 0.1}
    _, expected = trained(write_job(tmp_path, ids, None, layers, "cross_entropy", updater))
    (path,) = (tmp_path / "run/checkpoints").glob("step-*2.safetensors")
    for init_from in (str(path), [str(path)]):
        job = write_job(tmp_path, ids, None, layers, "cross_entropy", init_from=init_from)
        initial = prepare(load_job(job, ["seed=9"])).initial
        assert initial.keys() == expected.keys()
        for name, values in expected.items():
            assert_same_bits(initial[name], values)
    next((path.parent / "rows").iterdir()).unlink()
    with pytest.raises(JobError, match=r"is damaged: its row file .* is missing"):
        prepared(job)
