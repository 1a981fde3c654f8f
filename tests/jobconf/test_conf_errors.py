"""A wrong job.conf gets one message with its line and column."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from singa_py.errors import JobError
from singa_py.job import load_job
from singa_py.launch.cli.inspection import check
from tests.jobconf.confs import AUTOENCODER, IMAGES, RBM, TEXT, edited

IDS = """train_steps: 1 train_one_batch { alg: kBP } updater { type: kSGD }
neuralnet {
  layer { name: "data" type: kCSVInput store_conf { path: "ids.csv" batchsize: 4 shape: 1 } }
  layer { name: "rows" type: kEmbedding srclayers: "data" embedding_conf { vocab_size: 5 }
    param { init { type: kGaussian } } }
  layer { name: "loss" type: kSoftmaxLoss srclayers: ["rows", "data"] }
}"""
# In each edit, @ marks where the message must point.
CASES = {
    "unknown field": (IMAGES, "num_filters", "@num_filter", "Did you mean num_filters?"),
    "unknown enum": (IMAGES, "type: kReLU", "@type: kRelu", 'layer "relu": type: kRelu is not'),
    "enum by number": (RBM, "type: kSGD", "@type: 1", "1 is not known. Use kSGD"),
    "number in a list": (IMAGES, "include: kTrain", "@include: [kTrain, 0]", "0 is not known"),
    "no colon": (IMAGES, "momentum: 0.5", "momentum @0.5", 'syntax error: Expected ":"'),
    "no quotes": (IMAGES, '"out"', "@out", "syntax error"),
    "not an integer": (IMAGES, "train_steps: 6", "train_steps: @6.5", "syntax error"),
    "missing": (IMAGES, "lrn_conf { local_size: 3 }", "@lrn_conf { }", "local_size: missing"),
    "missing at the top": ("@" + IMAGES, "train_steps: 6", "", "train_steps: missing"),
    "missing rate block": (RBM, "kSGD", "kSGD @learning_rate { type: kStep }", "step_conf: miss"),
    "user layer": (IMAGES, "type: kReLU", '[my] { a: 1 } @user_type: "kMine"', "C++ layer"),
    "user updater": (RBM, "type: kSGD", '@user_type: "kMine"', "C++ updater"),
    "user type alone": (RBM, "type: kSGD", "@type: kUserUpdater", "user-defined C++"),
    "extension": (RBM, "type: kSGD", "type: kSGD @[a.b] { c: 1 }", "an extension"),
    "deprecated": (IMAGES, "type: kReLU", "@type: kMnist mnist_conf {}", "kMnist is deprecated"),
    "older schema": (IMAGES, "test_freq", "@test_frequency", "before v0.3"),
    "no source": (IMAGES, 'srclayers: "pool"', '@srclayers: "pol"', 'The nearest is "pool"'),
    "cycle": (IMAGES, 'srclayers: "pool"', '@srclayers: "norm"', "Break the cycle"),
    "mixed phases": (IMAGES, "relu_conf {}", "@exclude: kVal", "Use one of the two"),
    "same name": (IMAGES, 'name: "norm"', '@name: "relu"', "two layers of this name"),
    "no phase": (IMAGES, "disp_freq: 2", "@validate_steps: 1", "kVal lacks"),
    "same param": (IMAGES, 'name: "b2"', '@name: "b1"', "use share_from"),
    "no owner": (AUTOENCODER, 'share_from: "w"', '@share_from: "v"', 'no param "v"'),
    "own owner": (AUTOENCODER, '{ name: "w" }', '{ name: "w" @share_from: "w" }', "circle"),
    "few params": (
        AUTOENCODER,
        'param { name: "w" } param { name: "b" }',
        '@param { name: "w" }',
        "takes 2 param",
    ),
    "no loss": (RBM, "alg: kCD", "@alg: kBP", "needs a kSoftmaxLoss or kEuclideanLoss"),
    "two sizes": (RBM, '"vis" rbm_conf { hdim: 4', '"vis" rbm_conf { @hdim: 5', "must be that"),
    "shifted": (TEXT, "type: kGRU", "type: kGRU @shift: 1", "same time step"),
    "two lengths": (TEXT, "4 unroll_len: 5", "4 @unroll_len: 6", "the net's unroll_len"),
    "lmdb": (IMAGES, 'backend: "kvfile"', '@backend: "lmdb"', "singa-py convert"),
    "server groups": (RBM, "workspace", "@nserver_groups: 2 workspace", "Use a divisor"),
    "a range of ours": (IMAGES, "momentum: 0.5", "@momentum: 2", "(as updater.momentum): must"),
    "in a layer": (IMAGES, "num_output: 3", "@num_output: 0", 'layer "ip": innerproduct_conf.num_'),
    "a misfit": (
        edited(IMAGES, "AVG pad: 1", "AVG kernel: 30"),
        'layer { name: "pool"',
        '@layer { name: "pool"',
        'layer "pool" (as model.layers[1])',
    ),
    "absurd size": (
        edited(IMAGES, "num_output: 3", "num_output: 20000000"),
        'layer { name: "ip"',
        '@layer { name: "ip"',
        "not 20,000,000",
    ),
    "absurd text batch": (
        TEXT.replace("unroll_len: 5", "unroll_len: 1000000"),
        "batchsize: 4",
        "@batchsize: 2000000000",
        "a batch takes",
    ),
    "own start at the end": (
        AUTOENCODER,
        "train_steps: 1",
        'train_steps: 5 cluster { @workspace: "rbm" }',
        "which the run starts from",
    ),
    "own start on the way": (
        AUTOENCODER,
        "train_steps: 1",
        'step: 2 train_steps: 9 checkpoint_freq: 5 cluster { @workspace: "rbm" }',
        "which the run starts from",
    ),
    "scaled ids": (IDS, "shape: 1", "shape: 1 @mean_value: 1", "never scaled"),
    "unlike data": (
        edited(IMAGES, "std_value: 255 } }", "} }"),
        'layer { name: "data" type: kRecordInput include: kTest',
        '@layer { name: "data" type: kRecordInput include: kTest',
        "its std differs",
    ),
}


def message_for(text, overrides=()):
    Path("job.conf").write_text(text)
    with pytest.raises(JobError) as caught:
        check(Path("job.conf"), list(overrides))
    return str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_the_message_has_the_place_and_the_cause(case):
    base, old, new, words = CASES[case]
    before, _, after = edited(base, old, new).partition("@")
    message = message_for(before + after)
    line, column = before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1
    assert message.startswith(f"job.conf:{line}:{column}: ") and words in message, message


def test_a_fault_of_an_override_is_not_blamed_on_the_file():
    assert message_for(IMAGES, ["train.batch=0"]).startswith("job.conf: train.batch (from --set)")


def test_the_rarer_syntax_means_the_same_and_keeps_its_places():
    rare = edited(
        RBM,
        *("updater { type: kSGD }", "updater: < type: kSGD; delta: 1e-8f >, # layer {"),
        *('"train.bin"', "'tr' \"ain\\x2ebin\""),
        *("shape: 81", "shape: [0x51]"),
        *('param { share_from: "w" }\n    param {', 'param: [{ share_from: "w" },\n    {'),
        *("value: 0 } } }\n}", "value: 0 std: 3 } }] }\n}"),
    )
    plain, job = load_job(Path("a.conf"), text=RBM), load_job(Path("a pipe"), text=rare)
    assert (job.data, job.model, job.updater) == (plain.data, plain.model, plain.updater)
    assert job.origin.notices[-1].startswith('a pipe:11:49: layer "hid": param.init.std: no effect')


def test_a_toml_job_may_be_named_conf():
    text = (Path(__file__).parents[2] / "configs/digits.toml").read_text()
    assert not load_job(Path("digits.conf"), text=text).origin.notices


@settings(max_examples=150)
@given(st.sampled_from([IMAGES, TEXT, RBM]), st.data())
def test_a_damaged_file_gives_a_job_or_a_message(text, data):
    words = text.split(" ")
    odd = st.sampled_from([*'{}<>[]:,"\\', "-1", "0", "nan", "1e999", "9" * 30, '"\\xff"', *words])
    for _ in range(data.draw(st.integers(1, 2))):
        at = data.draw(st.integers(0, len(words) - 1))
        words[at : at + data.draw(st.integers(0, 2))] = data.draw(st.lists(odd, max_size=2))
    try:
        load_job(Path("job.conf"), text=" ".join(words))
    except JobError as error:
        assert re.match(r"job.conf:\d+:\d+: ", str(error)), error
