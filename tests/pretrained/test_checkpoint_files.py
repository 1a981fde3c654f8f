"""The forms in which a checkpoint's files may come, and the messages for those that are no use."""

import json
import shutil

import numpy as np
import pytest

from singa_py.errors import JobError
from singa_py.job import prepare
from singa_py.job.spec.load import job_from_dict
from singa_py.run import digest, read_tensors
from tests.pretrained import synthetic

BERT, LLAMA = synthetic.JOBS
QUERY = "bert.encoder.layer.1.attention.self.query.weight"
TABLE = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in synthetic.JOBS}
    return {name: (folder, synthetic.job_in(folder, name)) for name, folder in folders.items()}


@pytest.fixture
def prepared(originals, tmp_path):
    def prepare_changed(name, change=None, *overrides):
        folder, job = originals[name]
        shutil.rmtree(tmp_path)
        shutil.copytree(folder, tmp_path)
        if change:
            change(tmp_path / "base")
        return prepare(job_from_dict(job, tmp_path / "job.toml", overrides))

    return prepare_changed


def with_tensors(change):
    def rewrite(base):
        path = base / "model.safetensors"
        synthetic.write_tensors(path, change(read_tensors(path)))

    return rewrite


def without(*parts):
    return with_tensors(lambda x: {k: v for k, v in x.items() if not any(p in k for p in parts)})


def renamed(rename):
    return with_tensors(lambda x: {rename(name): tensor for name, tensor in x.items()})


def with_config(**keys):
    def rewrite(base):
        path = base / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | keys))

    return rewrite


def in_shards(base):
    stored, places = read_tensors(base / "model.safetensors"), {}
    for part in range(2):
        names = sorted(stored)[part::2]
        synthetic.write_tensors(base / f"{part}.safetensors", {x: stored[x] for x in names})
        places |= dict.fromkeys(names, f"{part}.safetensors")
    (base / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (base / "model.safetensors").unlink()


def old_name(name):
    return name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")


LEFTOVERS = {"bert.embeddings.position_ids": np.arange(24), "cls.predictions.bias": np.ones(64)}
SAME_MODEL = {
    "bare": (BERT, renamed(lambda name: name.removeprefix("bert."))),
    "old names": (BERT, renamed(old_name)),
    "leftovers": (BERT, with_tensors(lambda x: x | LEFTOVERS)),
    "float64": (BERT, with_tensors(lambda x: {k: v.astype(float) for k, v in x.items()})),
    "shards": (BERT, in_shards),
    "repeated output": (LLAMA, with_tensors(lambda x: x | {"lm_head.weight": x[TABLE]})),
    "only the output": (LLAMA, renamed(lambda name: name.replace(TABLE, "lm_head.weight"))),
}


@pytest.mark.parametrize(("name", "change"), SAME_MODEL.values(), ids=SAME_MODEL)
def test_other_forms_give_the_same_model(name, change, prepared):
    plain, changed = prepared(name), prepared(name, change)
    assert changed.declarations == plain.declarations
    assert digest(changed.initial) == digest(plain.initial)
    assert changed.remarks == plain.remarks


def test_an_output_matrix_that_differs_from_the_embedding_is_not_tied(prepared):
    training = prepared(LLAMA, with_tensors(lambda x: x | {"lm_head.weight": x[TABLE][::-1]}))
    assert "lm_head.weight" in training.initial


def test_unused_tensors_and_foreign_code_are_remarked_on(prepared):
    change = with_config(num_hidden_layers=1, auto_map={"AutoModel": "own.Model"})
    remarks = "\n".join(prepared(BERT, change).remarks)
    assert "leaves 16 tensor(s) unused" in remarks and "which is not run" in remarks


def with_head(labels, architecture="BertForSequenceClassification"):
    def rewrite(base):
        head = {"classifier.weight": np.ones((3, 12)), "classifier.bias": np.arange(3.0)}
        with_tensors(lambda x: x | head)(base)
        with_config(id2label=dict(enumerate(labels)), architectures=[architecture])(base)

    return rewrite


@pytest.mark.parametrize(
    ("change", "bias"),
    [
        (with_head("201"), [1, 2, 0]),
        (with_head("abc"), [0, 0, 0]),
        (with_head("011"), [0, 0, 0]),
        (with_head("201", "BertForTokenClassification"), [0, 0, 0]),
    ],
)
def test_a_head_is_kept_only_for_the_same_labels(change, bias, prepared):
    assert prepared(BERT, change).initial_value("classifier.bias").tolist() == bias


def pickled(base):
    (base / "model.safetensors").rename(base / "pytorch_model.bin")


def written(file, text):
    return lambda base: (base / file).write_text(text)


def one_shard_gone(base):
    in_shards(base)
    (base / "1.safetensors").unlink()


def kept_head_without_pooler(base):
    with_head("012")(base)
    without("pooler")(base)


def as_query(values):
    return with_tensors(lambda x: x | {QUERY: values})


TIMM = json.dumps({"architecture": "resnext50_32x4d"})
BAD_FILES = [
    (BERT, with_config(model_type="t5"), "model_type 't5', which singa-py does not have"),
    (BERT, written("config.json", TIMM), "timm's 'resnext50_32x4d'"),
    (BERT, written("config.json", "{"), "damaged config.json"),
    (BERT, lambda base: (base / "config.json").unlink(), "has no config.json"),
    (BERT, pickled, "only pickled weights"),
    (BERT, lambda base: (base / "model.safetensors").unlink(), "has no model.safetensors"),
    (BERT, written("model.safetensors", "version https://git-lfs"), "Git LFS"),
    (BERT, one_shard_gone, "lacks the shard '1.safetensors'"),
    (BERT, without(QUERY), f"lacks the tensor '{QUERY}'"),
    (BERT, without("pooler.dense.bias"), "lacks the tensor 'bert.pooler.dense.bias'"),
    (BERT, kept_head_without_pooler, "lacks the tensor 'bert.pooler.dense.weight'"),
    (BERT, as_query(np.ones((12, 11))), "with shape (12, 11), but its config.json calls for (12"),
    (BERT, as_query(np.ones((12, 12), np.int8)), "not quantised"),
    (BERT, as_query(np.full((12, 12), np.nan)), "NaN or infinity"),
    (BERT, with_config(position_embedding_type="relative_key"), "sets position_embedding_type"),
    (BERT, with_config(hidden_act="mish"), 'sets hidden_act = "mish"'),
    (BERT, with_config(is_decoder=True), "sets is_decoder = true"),
    (BERT, with_config(pruned_heads={"0": [1]}), "sets pruned_heads"),
    (BERT, with_config(quantization_config={"bits": 4}), "sets quantization_config"),
    (BERT, with_config(num_attention_heads=5), "is not 5 equal heads"),
    (BERT, with_config(vocab_size=30), "train.jsonl"),
    (BERT, with_config(max_position_embeddings=9), "tokens, and the model takes 9"),
    (LLAMA, with_config(tie_word_embeddings=False), "lacks the tensor 'lm_head.weight'"),
    (LLAMA, with_config(rope_scaling={"type": "yarn", "factor": 2}), "sets rope_scaling"),
    (LLAMA, with_config(rope_parameters={"rope_type": "dynamic"}), "sets rope_parameters"),
    (LLAMA, with_config(model_type="qwen2", use_sliding_window=True), "sets use_sliding_window"),
]


@pytest.mark.parametrize(("name", "change", "words"), BAD_FILES, ids=[x[2] for x in BAD_FILES])
def test_bad_files_get_one_message(name, change, words, prepared):
    with pytest.raises(JobError) as refusal:
        prepared(name, change)
    assert words in str(refusal.value)


BAD_KEYS = [
    (BERT, "model.pretrained=./gone", "gone is no folder"),
    (BERT, "model.task=generate", "model.task"),
    (BERT, "model.task=embed", "data.text"),
    (BERT, "model.freeze=['layer.7']", "'layer.7' matches no tensor"),
    (BERT, "model.freeze=['bed']", "'bed' matches no tensor"),
    (BERT, "model.freeze=['*']", "leaves nothing to train"),
    (BERT, "model.lora={}", "model.freeze.*does not go with model.lora"),
    (BERT, "model.loss={type='cross_entropy', class_weights=[1]}", "1 weights, for 3 classes"),
    (BERT, "model.loss=mse", 'does not go with the task "classify"'),
    (BERT, "model.init_from=base", "does not go with model.pretrained"),
    (BERT, "model.layers=[{type='relu'}]", "does not go with model.pretrained"),
    (BERT, "model={pretrained='base'}", "model.task.*missing"),
    (LLAMA, "model.lora.targets=['q_proj', 'query']", "'query' names no linear.*'v_proj'"),
    (LLAMA, "model.lora.targets=['embed_tokens']", "names no linear"),
    (LLAMA, "model.lora.targets='('", "is no regular expression"),
    (LLAMA, "data.fields={y='x'}", "Shift the labels|data.fields"),
]


@pytest.mark.parametrize(("name", "override", "pattern"), BAD_KEYS)
def test_bad_keys_get_one_message(name, override, pattern, prepared):
    with pytest.raises(JobError, match=pattern):
        prepared(name, None, override)


def test_embed_needs_other_matches_in_its_grain(prepared):
    with pytest.raises(JobError, match=r"train\.grain.*2 or more"):
        prepared(BERT, None, "model.task=embed", "train.grain=1")


@pytest.mark.parametrize(
    ("name", "override", "count"),
    [
        (BERT, "model.freeze=['embeddings', 'encoder.layer.0']", 16 + 4),
        (BERT, "model.freeze=['bert.encoder.*', '*.bias', 'embeddings.*']", 2),
        (LLAMA, "model.lora.targets='all-linear'", 2 * 2 * 7),
        (LLAMA, r"model.lora.targets='.*\.1\.mlp\..*'", 2 * 3),
        (LLAMA, "model.lora.targets=['0.self_attn.k_proj']", 2),
    ],
)
def test_patterns_choose_what_is_trained(name, override, count, prepared):
    assert len(prepared(name, None, override).declarations.of_kind("dense")) == count
