"""Each family and task beside transformers, on tiny random models."""

import json

import pytest

from singa_py import graph
from singa_py.nn.scope import Scope
from tests.pretrained import parity, tiny
from tests.pretrained.parity import Case, lora
from tests.pretrained.tiny import BATCH, SHUFFLED_LABELS

KEPT = {"id2label": SHUFFLED_LABELS}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 50.0, "factor": 4.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 13}


CASES = {
    "bert-kept-head-pairs": Case("bert", "classify", "classify", KEPT, data={"pairs": True}),
    "bert-embed": Case("bert", "embed", "embed"),
    "roberta": Case("roberta", "classify", "fill"),
    "xlm-roberta-regress": Case("xlm-roberta", "regress", "embed", {"hidden_act": "gelu_new"}),
    "distilbert-lora": Case("distilbert", "classify", "fill", model=lora()),
    "distilbert-kept-head": Case("distilbert", "classify", "classify", KEPT),
    "gpt2": Case("gpt2", "generate", "generate"),
    "llama-tied": Case("llama", "generate", "generate", {"tie_word_embeddings": True}),
    "qwen2-lora-bfloat16": Case("qwen2", "generate", "generate", {"dtype": "bfloat16"}, lora()),
    "resnet-basic": Case("resnet", "classify", "classify", KEPT | {"layer_type": "basic"}),
    "vit": Case("vit", "classify", "classify"),
    "dinov2-resized": Case("dinov2", "classify", "embed", data={"size": (12, 12)}),
}
FURTHER_CASES = {
    "bert-no-pooler-lora": Case("bert", "classify", "fill", model=lora("query", "dense")),
    "bert-kept-regress": Case("bert", "regress", "classify", {"num_labels": 1}),
    "bert-kept-head-lora": Case("bert", "classify", "classify", KEPT, lora()),
    "bert-frozen-float16": Case(
        "bert", "classify", "embed", {"dtype": "float16"}, {"freeze": ["embeddings", "layer.0"]}
    ),
    "bert-embed-lora": Case("bert", "embed", "embed", model=lora("dense")),
    "roberta-lora-regress": Case(
        "roberta", "regress", "fill", model={"lora": {"targets": "all-linear"}}
    ),
    "distilbert": Case("distilbert", "classify", "classify", KEPT | {"activation": "relu"}),
    "gpt2-lora": Case("gpt2", "generate", "embed", model=lora("c_attn", "c_proj")),
    "gpt2-regress": Case("gpt2", "regress", "generate", {"scale_attn_by_inverse_layer_idx": True}),
    "llama3-shards": Case(
        "llama", "generate", "generate", {"rope_parameters": LLAMA3, "shard": "8KB"}
    ),
    "llama-biases": Case(
        "llama", "classify", "generate", {"attention_bias": True, "mlp_bias": True, "head_dim": 8}
    ),
    "llama-linear-rope-embed": Case(
        "llama", "embed", "generate", {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}
    ),
    "qwen2": Case("qwen2", "generate", "generate"),
    "resnet-bottleneck": Case("resnet", "regress", "embed", {"hidden_sizes": [16, 32]}),
    "resnet-lora": Case(
        "resnet",
        "classify",
        "classify",
        {"downsample_in_bottleneck": True, "downsample_in_first_stage": True, "hidden_act": "silu"},
        lora(),
    ),
    "vit-resized": Case("vit", "classify", "embed", {"qkv_bias": False}, data={"size": (24, 12)}),
    "vit-lora": Case("vit", "classify", "classify", model=lora("q_proj", "value", "fc2")),
    "dinov2-lora": Case("dinov2", "regress", "embed", model=lora()),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=name) for name, case in CASES.items()]
    + [pytest.param(case, id=name, marks=pytest.mark.slow) for name, case in FURTHER_CASES.items()],
)
def test_family(case, tmp_path):
    base = tiny.save_model(tmp_path / "base", case.family, case.saved_as, **case.config)
    # The factor of 20 on the cosines also magnifies the gradients' rounding errors.
    parity.check(case, base, tmp_path, tolerance=parity.TIGHT * (5 if case.task == "embed" else 1))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["gelu", "eps"])
@pytest.mark.parametrize("name", ["bert-kept-head-pairs", "distilbert-kept-head", "gpt2", "vit"])
def test_the_comparison_sees_the_other_gelu_and_a_wrong_eps(name, fault, tmp_path, monkeypatch):
    def other_gelu(x, form=None):
        return gelu(x) if form else gelu(x, "tanh")

    def other_norm(x, weight, bias, eps):
        return norm(x, weight, bias, 1e-5 if eps < 1e-7 else 1e-12)

    gelu, norm, case = graph.gelu, graph.layer_norm, CASES[name]
    monkeypatch.setattr(
        graph, *("gelu", other_gelu) if fault == "gelu" else ("layer_norm", other_norm)
    )
    base = tiny.save_model(tmp_path / "base", case.family, case.saved_as, **case.config)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        parity.check(case, base, tmp_path, with_onnx=False)


ENCODER = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2}
DROPOUTS = {
    "bert": ENCODER | {"classifier_dropout": 0.3},
    "roberta": ENCODER,
    "distilbert": {"dropout": 0.1, "attention_dropout": 0.2, "seq_classif_dropout": 0.3},
    "gpt2": {"resid_pdrop": 0.1, "attn_pdrop": 0.2, "embd_pdrop": 0.3},
    "llama": {"attention_dropout": 0.2},
    "vit": ENCODER,
    "dinov2": ENCODER,
}


@pytest.mark.parametrize("family", DROPOUTS)
def test_dropout_acts_where_that_of_transformers_does(family, tmp_path, monkeypatch):
    """On both sides, dropout is replaced by a product with 1 - p, which needs no draws."""

    def attention(*arguments, dropout, **settings):
        return real(*arguments, **settings) * (1 - (dropout or 0))

    def shrunk(x, p=0.5, training=True, inplace=False):
        return x * (1 - p * training)

    real, case = graph.attention, Case(family, "classify", "classify")
    monkeypatch.setattr(graph, "attention", attention)
    monkeypatch.setattr(Scope, "attention_dropout", lambda self, p: p * self.training)
    monkeypatch.setattr(Scope, "dropout", lambda self, x, p: shrunk(x, p, self.training))
    monkeypatch.setattr(parity.F, "dropout", shrunk)
    base = tiny.save_model(tmp_path / "base", family, "classify", **KEPT, **DROPOUTS[family])
    columns = tiny.columns_for(family, "classify")
    job = tiny.job_for(tmp_path, columns, base, "classify")
    job["train"]["steps"] = 1
    tiny.train(job, tmp_path / "run")
    model = tiny.auto_class(family, "classify").from_pretrained(base, attn_implementation="eager")
    reference, rows = parity.Reference(case, columns, model), [*range(BATCH)]
    without = reference.loss(rows).item()
    model.train()
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["loss"]
    assert logged == pytest.approx(reference.loss(rows).item(), abs=1e-5)
    assert abs(logged - without) > 1e-3
