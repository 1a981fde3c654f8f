"""Compares a job with transformers: outputs, five steps of SGD, and the exports."""

import json
from typing import NamedTuple

import numpy as np
import pytest

import singa_py
from singa_py.data.ragged import joined
from singa_py.export.command import export
from singa_py.job import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.step.executor import Executor
from singa_py.step.passes import ReadOut
from singa_py.use.conform import dataset_of
from tests.pretrained import tiny
from tests.pretrained.tiny import BATCH, EXAMPLES, RATE, STEPS

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
F = torch.nn.functional
TIGHT = 1e-5
"""For tiny models. At 1e-4, the other form of GELU or a wrong eps would mostly pass."""


class Case(NamedTuple):
    family: str
    task: str
    saved_as: str
    """The task of the model in the files. "embed" is a bare body."""
    config: dict = {}  # noqa: RUF012
    model: dict = {}  # noqa: RUF012
    data: dict = {}  # noqa: RUF012


def lora(*targets, **settings):
    return {"lora": {"rank": 2, "alpha": 6, **settings} | ({"targets": targets} if targets else {})}


class Reference:
    """The task's output and loss, from a model of transformers that sees each text unpadded."""

    def __init__(self, case, columns, model):
        self.case, self.columns, self.model = case, columns, model

    def _each(self, column, rows):
        for row in rows:
            given = {"input_ids": torch.tensor([self.columns[column][row]])}
            if "types" in self.columns:
                given["token_type_ids"] = torch.tensor([self.columns["types"][row]])
            if "roberta" not in self.case.family:  # a decoder would look for padding at the end
                self.model.config.pad_token_id = None
            yield self.model(**given)

    def outputs(self, rows, column="x"):
        if self.case.family in tiny.PICTURE_FAMILIES:
            pictures = torch.tensor(self.columns["x"])[rows]
            resized = self.case.family == "vit" and self.model.config.image_size in (16, 224)
            return self.model(
                pictures, **{"interpolate_pos_encoding": True} if resized else {}
            ).logits
        if self.case.task != "embed":
            return torch.cat([x.logits.flatten(0, -2) for x in self._each(column, rows)])
        hidden = [x.last_hidden_state[0] for x in self._each(column, rows)]
        return torch.stack([x[-1] if self.case.family == "llama" else x.mean(0) for x in hidden])

    def loss(self, rows):
        outputs, task = self.outputs(rows), self.case.task
        if task == "embed":
            cosines = F.normalize(outputs) @ F.normalize(self.outputs(rows, "match")).T
            return F.cross_entropy(20 * cosines, torch.arange(len(rows)))
        y = torch.cat([torch.tensor(self.columns["y"][row]).reshape(-1) for row in rows])
        if task == "regress":
            return F.mse_loss(outputs[:, 0], y)
        if task == "classify":
            rows_of = {label: row for row, label in self.model.config.id2label.items()}
            y = torch.tensor([rows_of[str(label)] for label in y.tolist()])
        return F.cross_entropy(outputs, y)

    def test_loss(self):
        self.model.eval()
        with torch.no_grad():
            size = BATCH if self.case.task == "embed" else EXAMPLES
            return np.mean([self.loss([*range(i, i + size)]) for i in range(0, EXAMPLES, size)])


def starting_model(case, folder, training):
    """transformers' own reading of the files, with our draws for whatever is new."""
    adaptation, settings = training.summary.pretrained, {"dtype": torch.float32}
    if adaptation["fresh"]:
        settings |= {
            "id2label": dict(enumerate(adaptation["labels"])),
            "ignore_mismatched_sizes": True,
        }
    model = tiny.auto_class(case.family, case.task).from_pretrained(folder, **settings)
    module_name = training.model._function.family.module_name
    prefix = f"{model.base_model_prefix}." if case.task == "embed" else ""
    names = {module_name(name).removeprefix(prefix): name for name in training.declarations}
    if own := training.job.model.lora:
        targets = [name.removesuffix(".lora_A.weight") for name in names if "lora_A" in name]
        config = peft.LoraConfig(r=own.rank, lora_alpha=own.alpha, target_modules=targets)
        config.fan_in_fan_out = case.family == "gpt2"
        model = peft.get_peft_model(model, config)
    for stored, tensor in model.named_parameters():
        name = names.get(stored.removeprefix("base_model.model.").replace(".default", ""))
        is_new = name and ("lora_" in name or name.rpartition(".")[0] in adaptation["fresh"])
        if is_new:
            tensor.data = torch.tensor(training.initial_value(name))
        is_frozen = any(f".{part}." in stored for part in case.model.get("freeze", ()))
        tensor.requires_grad = bool(is_new) if own else not is_frozen
    return model


def in_user_units(model, adaptation, scale, shift):
    """Turns a new head, which starts in standard units, into one for the data's."""
    head = model.get_submodule(adaptation["fresh"][-1])
    head.weight.data *= scale
    if head.bias is not None:
        head.bias.data = head.bias.data * scale + shift


def five_steps(reference, training, rate):
    model, adaptation = reference.model, training.summary.pretrained
    quantity = adaptation["quantity"] or {"scale": 1.0, "shift": 0.0}
    if adaptation["quantity"] and adaptation["fresh"]:
        in_user_units(model, adaptation, quantity["scale"], quantity["shift"])
    model.train()
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d) and not module.weight.requires_grad:
            module.eval()
    last = training.model._function.family.head[-1]
    for step in range(STEPS):
        start = step * BATCH % EXAMPLES
        model.zero_grad()
        reference.loss([*range(start, start + BATCH)]).backward()
        for name, tensor in model.named_parameters():
            if tensor.grad is not None:
                # Our loss is in standard units, and so are the last layer's weights.
                is_last = f".{name}".rpartition(".")[0].endswith(f".{last}")
                tensor.data -= rate * tensor.grad / (1 if is_last else quantity["scale"] ** 2)


def loaded(case, folder):
    model, found = tiny.auto_class(case.family, case.task).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(found.values()), found
    assert model.dtype == torch.float32
    return model


def check_weights(case, ours, theirs, before, tolerance):
    ours, moved, error = ours.state_dict(), 0.0, 0.0
    for name, tensor in theirs.state_dict().items():
        if case.task == "classify" and len(tensor.shape) and len(tensor) == 3:
            labels = theirs.config.id2label
            tensor = tensor[sorted(labels, key=labels.get)]
        is_interpolated = "position_embeddings" in name and ours[name].shape != tensor.shape
        if not (is_interpolated or name.endswith("num_batches_tracked")):
            np.testing.assert_allclose(ours[name], tensor, rtol=1e-5, atol=tolerance, err_msg=name)
            is_of_body = len(tensor) > 3 and "running" not in name
            if is_of_body and name in before and before[name].shape == tensor.shape:
                error = max(error, float((tensor - ours[name]).abs().max()))
                moved = max(moved, float((tensor - before[name]).abs().max()))
    print(f"weights moved by {moved:.1e}, and differ by {error:.1e}")
    assert moved > 20 * error, "the steps are too small to show anything"


def assert_close(found, wanted, tolerance):
    """Above 4, the tolerance grows with the outputs: a language model's scores reach 100."""
    wanted = np.asarray(wanted)
    print(f"outputs up to {abs(wanted).max():.1f} differ by {abs(found - wanted).max():.1e}")
    np.testing.assert_allclose(
        found, wanted, rtol=0, atol=tolerance * max(1, abs(wanted).max() / 4)
    )


def our_outputs(case, run, columns):
    """Log-probabilities for classes, and otherwise the model's outputs."""
    loaded = singa_py.load(run)
    if case.task != "generate":
        predicted = loaded.predict({name: x for name, x in columns.items() if name != "y"})
        is_class = case.task == "classify"
        return (
            np.log(predicted.probabilities) if is_class else predicted.values.reshape(EXAMPLES, -1)
        )
    trained, ids = loaded._trained, joined(columns["x"], None)
    built = trained.built_on_blanks(trained.pretrained.network.at_every_token)
    dataset = dataset_of(trained.description, {"x": ids, "y": ids})
    passes = Executor(*built, trained.grain).predict(dataset, ReadOut(lambda x: [x], False))
    return np.concatenate([computed.values[0].copy() for _, computed in passes])


def check_onnx(case, run, columns, wanted, tolerance):
    runtime = pytest.importorskip("onnxruntime")
    export(run, run / "model.onnx")
    session = runtime.InferenceSession(run / "model.onnx")
    if case.family in tiny.PICTURE_FAMILIES:
        given = {"x": np.array(columns["x"], np.float32)}
    else:
        given = {"x_lengths": np.array([len(x) for x in columns["x"]])}
        for name in {"x", "types"} & columns.keys():
            given[name] = np.array([x + [0] * (13 - len(x)) for x in columns[name]])
    (found,) = session.run(["values" if case.task == "regress" else "scores"], given)
    if case.task == "generate":
        found = np.concatenate([x[:n] for x, n in zip(found, given["x_lengths"], strict=True)])
    assert_close(found.reshape(wanted.shape), wanted, tolerance)


def check(case, base, tmp_path, rate=RATE, reference=None, with_onnx=True, tolerance=TIGHT):
    """`reference` is the same model for transformers, if that cannot read `base`."""
    columns, run = tiny.columns_for(case.family, case.task, **case.data), tmp_path / "run"
    job = tiny.job_for(tmp_path, columns, base, case.task, **case.model)
    job["updater"]["lr"] = rate
    result, rows = tiny.train(job, run), [*range(EXAMPLES)]
    training = prepare(job_from_dict(job, tmp_path / "job.toml"))
    adaptation = training.summary.pretrained
    assert bool(adaptation["kept_rows"]) == bool({"id2label", "num_labels"} & case.config.keys())
    unit = adaptation["quantity"]["scale"] ** 2 if adaptation["quantity"] else 1

    theirs = Reference(case, columns, starting_model(case, reference or base, training))
    plain = theirs.model.get_base_model() if "lora" in case.model else theirs.model
    before = {name.replace(".base_layer", ""): x.clone() for name, x in plain.state_dict().items()}
    five_steps(theirs, training, rate)
    assert theirs.test_loss() / unit == pytest.approx(result["test"]["loss"], abs=1e-4)
    assert singa_py.load(run).evaluate()["loss"] == result["test"]["loss"]

    export(run, tmp_path / "whole", "transformers")
    ours = Reference(case, columns, loaded(case, tmp_path / "whole"))
    merged = theirs.model.merge_and_unload() if "lora" in case.model else theirs.model
    check_weights(case, ours.model, merged, before, tolerance)
    assert ours.test_loss() / unit == pytest.approx(result["test"]["loss"], abs=1e-4)
    outputs = ours.outputs(rows).detach().numpy()
    if with_onnx:
        check_onnx(case, run, columns, outputs, tolerance)
    wanted = F.log_softmax(torch.tensor(outputs), 1) if case.task == "classify" else outputs
    assert_close(our_outputs(case, run, columns), wanted, tolerance)

    if "lora" in case.model:
        names = {"transformers": transformers, "peft": peft}
        _, *usage = export(run, tmp_path / "adapter", "peft").splitlines()
        exec("\n".join(line.strip() for line in usage), names)
        adapted = Reference(case, columns, names["model"])
        assert adapted.test_loss() / unit == pytest.approx(result["test"]["loss"], abs=1e-4)
        assert_close(adapted.outputs(rows).detach().numpy(), outputs, tolerance)
        settings = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
        assert settings["base_model_name_or_path"] == str(base)
