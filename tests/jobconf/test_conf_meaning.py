"""What a job.conf trains, against SINGA's formulas in float64, and what its other blocks become."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import singa_py
from singa_py.job import load_job, prepare
from singa_py.launch.cli.convert import convert_job
from tests.jobconf import confs
from tests.jobconf.confs import edited

M, RHO, B1, B2, D = 0.5, 0.8, 0.7, 0.9, 1e-3


def sgd(g, r, h, u):
    return M * h - r * g, u, M * h - r * g


def nesterov(g, r, h, u):
    return (new := M * h + r * g), u, M * h - (1 + M) * new


def adagrad(g, r, h, u):
    return (h := h + g * g), u, -r * g / np.sqrt(h + D)


def rmsprop(g, r, h, u):
    return (h := RHO * h + (1 - RHO) * g * g), u, -r * g / np.sqrt(h + D)


def adadelta(g, r, h, u):
    h = RHO * h + (1 - RHO) * g * g
    x = g * np.sqrt(u + D) / np.sqrt(h + D)
    return h, RHO * u + (1 - RHO) * x * x, -r * x


def adam(g, r, h, u):
    h, u = B1 * h + (1 - B1) * g, B2 * u + (1 - B2) * g * g
    return h, u, -r * h / np.sqrt(u + D)


def adamax(g, r, h, u):
    h, u = B1 * h + (1 - B1) * g, np.maximum(B2 * u, abs(g)) + D
    return h, u, -r * h / u


BETAS = f"{{ beta1: {B1} beta2: {B2} }}"
# Each updater goes with one kind of rate, given as a share of base_lr.
RULES = {
    "kSGD": (sgd, "", "kFixed", lambda t: 1),
    "kNesterov": (
        *(nesterov, "", "kStep step_conf { gamma: 0.5 change_freq: 2 }"),
        lambda t: 0.5 ** (t // 2),
    ),
    "kAdaGrad": (
        *(adagrad, "", "kLinear linear_conf { change_freq: 4 final_lr: 0.005 }"),
        lambda t: 1 - t / 4 + t / 4 * 0.5,
    ),
    "kRMSProp": (
        *(rmsprop, f"rmsprop_conf {{ rho: {RHO} }}"),
        *("kExponential exponential_conf { change_freq: 3 }", lambda t: 2 ** (-t / 3)),
    ),
    "kAdaDelta": (
        *(adadelta, f"adadelta_conf {{ rho: {RHO} }}"),
        *("kInverse inverse_conf { gamma: 0.5 pow: 0.75 }", lambda t: (1 + t / 2) ** -0.75),
    ),
    "kAdam": (
        *(adam, f"adam_conf {BETAS}", "kInverseT inverset_conf { final_lr: 3 }"),
        lambda t: 1 / (1 + t / 3),
    ),
    "kAdamMax": (
        *(adamax, f"adammax_conf {BETAS}"),
        "kFixedStep fixedstep_conf { step: [0, 4] step_lr: [0.02, 0.005] }",
        lambda t: 2 if t < 4 else 0.5,
    ),
}


def train(text, name="job"):
    Path(f"{name}.conf").write_text(text)
    return singa_py.train(f"{name}.conf", name, workers=1, threads=1)


@pytest.mark.parametrize("kind", RULES)
def test_a_tied_autoencoder_follows_the_formulas(kind):
    rule, settings, rate, share = RULES[kind]
    data, rng = confs.write_data().reshape(20, 81) / 255, np.random.default_rng(1)
    shapes = {"w": (4, 81), "b": (4,), "a": (81,)}
    start = {name: rng.normal(0, 0.1, shape).astype(np.float32) for name, shape in shapes.items()}
    save_file(start, "start")
    updater = f"""{kind} {settings} momentum: {M} delta: {D} weight_decay: 0.1
        clip_low: -0.6 clip_high: 0.3 learning_rate {{ type: {rate} }}"""
    train(
        edited(
            confs.AUTOENCODER,
            *("kSGD learning_rate { base_lr: 0.25 }", updater),
            *("rbm/checkpoint/step5-worker0", "start"),
            *(
                "train_steps: 1",
                'step: 1 train_steps: 7 cluster { nworkers_per_group: 2 workspace: "."}',
            ),
            *('name: "b"', 'name: "b" lr_scale: 2 wd_scale: 0.5'),
        )
    )

    p = {name: value.astype(float) for name, value in start.items()}
    states = dict.fromkeys(p, (0, 0))
    for t in range(1, 7):
        x = data[(8 * (t - 1) + np.arange(8)) % 20]
        hidden = x @ p["w"].T + p["b"]
        up = (hidden @ p["w"] + p["a"] - x) / 8
        down = up @ p["w"].T
        means = {"w": hidden.T @ up + down.T @ x, "b": down.sum(0), "a": up.sum(0)}
        for name, mean in means.items():
            total = 2 * mean if "Ada" in kind and kind != "kAdaGrad" else (2 * mean).clip(-0.6, 0.3)
            lr_scale, wd_scale = (2, 0.5) if name == "b" else (1, 1)
            g = total / (4 if name == "w" else 2) + 0.1 * wd_scale * p[name]
            *states[name], move = rule(g, 0.01 * share(t) * lr_scale, *states[name])
            p[name] = p[name] + move
    trained = load_file("checkpoint/step7-worker0")
    for name, value in p.items():
        np.testing.assert_allclose(trained[name] - start[name], value - start[name], 1e-3, 1e-6)


def test_a_chain_finds_what_the_job_before_it_left():
    confs.write_data()
    with pytest.raises(singa_py.JobError, match=r"next.conf:2:1: checkpoint_path .* first train"):
        train(confs.AUTOENCODER, "next")
    train(confs.RBM, "first")
    left = load_file("rbm/checkpoint/step5-worker0")
    initial = prepare(load_job(Path("next.conf"), text=confs.AUTOENCODER)).initial
    assert initial.keys() == left.keys() == {"w", "a", "b"}
    assert all(np.array_equal(initial[name], left[name]) and left[name].any() for name in left)


@pytest.mark.parametrize("workers", [1, 2])
def test_the_workspace_gets_the_model_of_each_checkpoint_step(workers):
    confs.write_data()
    cadence = "step: 1 train_steps: 12 checkpoint_freq: 3 checkpoint_after: 5"
    Path("long.conf").write_text(edited(confs.RBM, "train_steps: 5", cadence))
    singa_py.train("long.conf", workers=workers, threads=1)
    left = {path.name: path.read_bytes() for path in Path("rbm/checkpoint").iterdir()}
    assert left.keys() == {f"step{step}-worker0" for step in (5, 8, 11, 12)}
    train(edited(confs.RBM, "train_steps: 5", "step: 1 train_steps: 8"))
    assert left["step8-worker0"] == Path("job/model.safetensors").read_bytes()


def test_a_job_may_go_on_from_a_step_in_its_own_workspace():
    text = 'step: 5 train_steps: 12 checkpoint_freq: 5 cluster { workspace: "rbm" }'
    job = load_job(Path("job.conf"), text=edited(confs.AUTOENCODER, "train_steps: 1", text))
    assert prepare(job, may_lack_files=True).steps == 7


def test_rare_but_legal_settings():
    def translated(text, *pairs):
        return load_job(Path("job.conf"), text=edited(text, *pairs))

    rising = translated(confs.IMAGES, "gamma: 0.5", "gamma: 1.5")
    assert rising.updater.schedule.rate(2, step=9, steps=10) == 2 * 1.5**2
    untyped = translated(confs.AUTOENCODER, 'name: "b"', 'name: "b" init { value: 0 }')
    assert untyped.model == translated(confs.AUTOENCODER).model
    assert "param.init: no effect" in untyped.origin.notices[-1]
    assert translated(confs.TEXT, *["unroll_len: 5", "unroll_len: 1"] * 2).data.context == 1


@pytest.mark.parametrize("text", [confs.TEXT, confs.EMBEDDED], ids=["one-hot", "embedding"])
def test_an_unrolled_loss_is_a_sum_over_time(text):
    confs.write_data()
    train(edited(text, "train_steps: 4", "train_steps: 1"))
    # The last layer starts at zero, so each of the 5 places has 7 equal scores.
    line = json.loads(Path("job/metrics.jsonl").read_text())
    assert line["loss"] == pytest.approx(5 * math.log(7))


def test_a_conversion_gives_the_same_digest_from_another_folder(tmp_path, monkeypatch):
    confs.write_data()
    result = train(confs.IMAGES)
    convert_job(Path("job.conf"), Path("elsewhere/job.toml"), ["train.snapshot=last"])
    monkeypatch.chdir("job")
    assert singa_py.train("../elsewhere/job.toml", "../again", workers=1, threads=1) == result
    assert (tmp_path / "last").read_bytes() == Path("../out/checkpoint/step6-worker0").read_bytes()
    with pytest.raises(singa_py.JobError, match="exists already"):
        convert_job(Path("../job.conf"), Path("../elsewhere/job.toml"), [])
    with pytest.raises(singa_py.JobError, match=r"is no job\.conf"):
        convert_job(Path("../elsewhere/job.toml"), Path("twice.toml"), [])


def test_layers_are_sorted_and_one_phase_may_have_more():
    bypass = """layer { name: "ip" type: kInnerProduct srclayers: "tanh" include: kTest
        innerproduct_conf { num_output: 3 } } layer { name: "softmax\""""
    text = edited(
        confs.IMAGES,
        *("type: kDropout", "type: kDropout include: kTrain"),
        *("type: kInnerProduct", "type: kInnerProduct include: kTrain"),
        *('layer { name: "softmax"', bypass),
    )
    layers = load_job(Path("job.conf"), text=text).model.layers
    names = ["conv", "pool", "relu", "norm", "tanh", "drop", "ip_input", "ip"]
    assert [layer.name for layer in layers] == names
    assert {layer.name: layer.phase for layer in layers if layer.phase} == {"drop": "train"}
    assert (layers[0].kernel, layers[0].padding, layers[1].stride) == ((3, 2), 1, 2)


@pytest.mark.parametrize(
    ("counts", "separate", "ranks", "layout", "mode"),
    [
        ((1, 3, 1, 2), True, None, (3, 2), ("sync", None, None, None)),
        ((1, 3, 1, 3), False, None, (3, 0), ("sync", None, None, None)),
        ((2, 3, 1, 2), True, None, (6, 2), ("async", 2, None, None)),
        ((2, 1, 2, 1), False, None, (2, 0), ("local", 2, 3, "sum")),
        ((1, 3, 1, 2), True, 2, (None, 1), ("sync", None, None, None)),
    ],
    ids=["sandblaster", "allreduce", "downpour", "hogwild", "two ranks"],
)
def test_topologies(counts, separate, ranks, layout, mode):
    block = """nworker_groups: {} nworkers_per_group: {} nserver_groups: {} nservers_per_group: {}
        sync_freq: 3 server_worker_separate: {}""".format(*counts, str(separate).lower())
    text = edited(confs.IMAGES, "nworkers_per_group: 2", block)
    job, groups = load_job(Path("job.conf"), text=text, ranks=ranks), counts[0]
    assert (job.cluster.workers, job.cluster.servers) == layout
    assert (job.train.mode, job.train.groups, job.train.period, job.train.merge) == mode
    # Each group takes all 6 steps, and halves its rate at its own fourth.
    assert (job.train.steps, job.updater.schedule.step_size) == (6 * groups, 4 * groups)
    assert job.train.snapshot.replace("{step}", str(job.train.steps)).endswith("step6-worker0")
