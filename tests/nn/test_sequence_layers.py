"""What training beside PyTorch leaves out of the layers for sequences: dropout and refusals."""

import pytest
from safetensors.numpy import load_file

import singa_py
from tests.reference import normal


def trained(folder, layers, rate=0.1):
    split = {"x": normal(0, 8, 5, 4), "y": normal(1, 8, 5, 4)}
    job = {
        "data": {"train": split, "test": split},
        "model": {"layers": layers, "loss": "mse"},
        "train": {"batch": 8, "steps": 2},
        "updater": {"type": "sgd", "lr": rate},
    }
    return singa_py.train(job, folder)


@pytest.mark.parametrize(
    ("layer", "key"),
    [
        ({"type": "attention", "heads": 2}, "dropout"),
        ({"type": "transformer", "heads": 2, "kv_heads": 1}, "attention_dropout"),
        ({"type": "lstm", "units": 4, "layers": 2}, "dropout"),
    ],
)
def test_dropout_acts_in_training_alone(layer, key, tmp_path):
    def results(rate):
        return [trained(tmp_path / f"{p}-{rate}", [layer | {key: p}], rate) for p in (0.0, 0.5)]

    plain, dropped = results(0.1)
    assert plain["digest"] != dropped["digest"]
    plain, dropped = results(1e-30)
    assert plain["test"] == dropped["test"]


def test_separate_gates_have_tensors_for_each_layer_and_direction(tmp_path):
    keys = {"units": 2, "layers": 2, "bidirectional": True, "separate_gates": True}
    trained(tmp_path, [{"type": "gru", **keys}])
    names = {name for name in load_file(tmp_path / "model.safetensors") if "weight_hz" in name}
    assert names == {f"0.weight_hz{x}" for x in ("", "_reverse", "_l1", "_l1_reverse")}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({"type": "lstm", "units": 4, "dropout": 0.1}, "needs layers above 1"),
        ({"type": "lstm", "units": 4, "inputs": ["x"] * 2}, r"\(5, 4\). It needs \(1, 4\)"),
        ({"type": "lstm", "units": 4, "inputs": ["x"] * 4}, "at most an initial state and cell"),
        ({"type": "gru", "units": 4, "inputs": ["x"] * 3}, "at most an initial state"),
        ({"type": "attention", "heads": 3}, "not 3 equal heads"),
        ({"type": "attention", "heads": 4, "kv_heads": 3}, "must divide the 4 heads"),
        ({"type": "attention", "heads": 2, "inputs": ["x"] * 2}, "needs causal = false"),
        ({"type": "attention", "heads": 2, "inputs": ["x"] * 3}, "`takes` must name each input"),
        (
            {"type": "transformer", "heads": 2, "inputs": ["x"] * 2, "takes": ["memory_mask"]},
            "needs a memory",
        ),
    ],
)
def test_a_misfit_is_refused_with_its_place(layer, message, tmp_path):
    with pytest.raises(singa_py.JobError, match=rf"(?s)model\.layers\[0\].*{message}"):
        trained(tmp_path, [layer])
