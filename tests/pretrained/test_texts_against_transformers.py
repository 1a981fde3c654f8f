"""Ids, pixels and greedy answers beside those of transformers."""

import json

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py.data.formats.tokenized.tasks import TextTask
from singa_py.data.formats.tokenized.tokenizer import CheckpointTokenizer
from singa_py.errors import JobError
from singa_py.hub import Repository
from tests.pretrained import tiny, tiny_text
from tests.pretrained.tiny_text import job_for, source_for, write_table

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
TEXTS = [
    "NA",
    " Two  007 spaces,  1\n\nline ",
    "Ünï 日本語 🙂 don't",
    "long words " * 12,
    "x <s> [SEP]",
]
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZERS = [
    *("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilbert-base-uncased"),
    *("FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base", "distilbert/distilgpt2", SMOL),
]


def both_tokenizers(name):
    try:
        repository = Repository(name, "test")
    except JobError as error:
        pytest.skip(str(error))
    theirs = transformers.AutoTokenizer.from_pretrained(repository.folder)
    return CheckpointTokenizer(repository, "classify"), theirs


@pytest.mark.slow
@pytest.mark.parametrize("name", TOKENIZERS)
def test_real_tokenizers_give_the_same_ids(name):
    ours, theirs = both_tokenizers(name)
    for texts in [*([x] for x in TEXTS), *([x, y] for x in TEXTS for y in TEXTS)]:
        for limit in 11, 12, 500:
            expected, found = (
                theirs(*texts, truncation=True, max_length=limit),
                ours.whole(texts, limit),
            )
            assert found.ids == expected["input_ids"], (texts, limit)
            assert found.types == expected.get("token_type_ids", found.types)


@pytest.mark.slow
def test_a_real_chat_template_gives_the_same_ids():
    ours, theirs = both_tokenizers(SMOL)
    roles = ["user", "assistant"] * 2
    chat = [{"role": role, "content": text} for role, text in zip(roles, TEXTS, strict=False)]
    task = TextTask("generate", ("messages",), 500, 500, is_chat=True)
    prompt = theirs.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
    assert task.prompt(ours, TEXTS[0]) == prompt
    row, _ = task.row(ours, [json.dumps(chat)], with_targets=True)
    assert [*row["x"], row["y"][-1]] == theirs.apply_chat_template(chat)["input_ids"][:-1]
    counted = theirs.decode([label for label in row["y"] if label >= 0])
    assert counted.lstrip() == f"{TEXTS[1].lstrip()}<|im_end|>{TEXTS[3]}<|im_end|>"


@pytest.mark.parametrize("is_legacy", [False, True])
def test_an_old_llama_tokenizer_puts_spaces_where_transformers_does(tmp_path, is_legacy):
    from tokenizers import Tokenizer, models, normalizers

    vocabulary = {x: at for at, x in enumerate(["<unk>", "<s>", "</s>", "▁", "a", "▁a"])}
    old = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>", byte_fallback=True))
    old.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    old.add_special_tokens(["<unk>", "<s>", "</s>"])
    old.save(str(tmp_path / "tokenizer.json"))
    settings = {"tokenizer_class": "LlamaTokenizer", "legacy": is_legacy}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    ours, theirs = both_tokenizers(str(tmp_path))
    for text in "a a", " a", "a</s>a", "<s> a":
        assert ours.plain(text).ids == theirs(text, add_special_tokens=False)["input_ids"]


@pytest.mark.parametrize(
    ("family", "dtype", "model"),
    [
        ("gpt2", "float32", {}),
        ("llama", "float16", {"freeze": ["mlp"]}),
        ("qwen2", "bfloat16", {"lora": {"rank": 2}}),
    ],
)
def test_greedy_answers_are_the_same(tmp_path, family, dtype, model):
    from singa_py.export.command import export

    sizes = {"vocab_size": 258, "max_position_embeddings": 200, "eos_token_id": 256}
    sizes |= (
        {"n_positions": 200, "n_inner": 4096} if family == "gpt2" else {"intermediate_size": 4096}
    )
    folder = tiny.save_model(tmp_path / "model", family, "generate", dtype, **sizes)
    for name, text in tiny_text.tokenizer_of_bytes().items():
        (folder / name).write_text(text, "utf-8")
    path = write_table(tmp_path / "a.csv", "qa", "ab", "cd")
    job = job_for(folder, "generate", path, model, lr=0.001, text="q", target="a")
    singa_py.train(job, tmp_path / "run", threads=1)
    export(tmp_path / "run", tmp_path / "tuned", "transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    tokenizer = transformers.TokenizersBackend.from_pretrained(tmp_path / "tuned")
    run = singa_py.load(tmp_path / "run")
    for prompt in "abc", "abd" * 45:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        ids = theirs.generate(
            inputs["input_ids"],
            attention_mask=inputs["attention_mask"],
            max_new_tokens=30,
            do_sample=False,
        )[0]
        expected = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        assert run.sample(prompt, temperature=0, length=30) == expected != ""
        with torch.no_grad():
            scores = theirs(ids[None]).logits[0, -1]
        np.testing.assert_allclose(
            run._answers._decoding.scores_after(ids.tolist()), scores, atol=1e-4
        )


IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
TIMM = {"input_size": [3, 20, 20], "interpolation": "bicubic", "crop_pct": 0.8}
TIMM |= {"mean": IMAGENET["image_mean"], "std": IMAGENET["image_std"]}


@pytest.mark.parametrize(
    ("kind", "settings", "resize"),
    [
        ("ViT", {"size": 16}, None),
        ("ConvNext", {"size": 20, "crop_pct": 0.875, "resample": 3, **IMAGENET}, None),
        ("Bit", {"size": {"shortest_edge": 21}, "crop_size": {"height": 16, "width": 18}}, None),
        ("ConvNext", {"size": 20, **IMAGENET}, 24),
        ("timm", {"size": 20, "crop_pct": 0.8, **IMAGENET}, None),
    ],
)
def test_pictures_are_prepared_alike(tmp_path, kind, settings, resize):
    (model := tmp_path / "model").mkdir()
    config = {"architecture": "resnet18", "pretrained_cfg": TIMM} if kind == "timm" else {}
    (model / "config.json").write_text(json.dumps(config or {"model_type": "resnet"}))
    if kind != "timm":
        stated = settings | {"feature_extractor_type": f"{kind}FeatureExtractor"}
        (model / "preprocessor_config.json").write_text(json.dumps(stated))
    rng, pictures = np.random.default_rng(0), []
    for label, shape in enumerate([(50, 37, 3), (9, 14), (30, 61, 3)]):
        (folder := tmp_path / "pictures" / str(label)).mkdir(parents=True)
        pictures.append(Image.fromarray(rng.integers(40, 200, shape, np.uint8)))
        pictures[-1].save(folder / "a.png")
    source = source_for(model, "classify", folder.parent, **({"resize": resize} if resize else {}))
    if resize:
        kind, settings = "ViT", settings | {"size": resize, "resample": 3}
    processor = getattr(transformers, f"{kind.replace('timm', 'ConvNext')}ImageProcessorPil")
    expected = processor(**settings)([x.convert("RGB") for x in pictures])["pixel_values"]
    shift, scale = (x[:, None, None] for x in source.scaling[:2])
    # Pillow may take the height first, and then rounds a pixel otherwise.
    np.testing.assert_allclose((source.splits["train"].x - shift) / scale, expected, atol=0.018)
