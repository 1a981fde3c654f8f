"""From texts and picture files, an export with its own preprocessing predicts what the run does."""

import json

import numpy as np
import pytest
from PIL import Image

import singa_py
from singa_py.export.command import export
from singa_py.hub import POOLING
from tests.pretrained import tiny, tiny_text

transformers = pytest.importorskip("transformers")
TEXTS = ["good film", "a bad , bad , bad , bad , bad film", "na", "007 , a good film"]


def trained(folder, job, library="transformers"):
    singa_py.train(job, folder / "run", threads=1)
    export(folder / "run", folder / "out", library)
    return singa_py.load(folder / "run"), str(folder / "out")


@pytest.mark.parametrize("save", [tiny_text.save_encoder, tiny_text.save_decoder])
def test_a_padded_batch_of_cut_texts(save, tmp_path):
    rows = zip(TEXTS, ["yes", "no", "né", "yes"], strict=True)
    table = tiny_text.write_table(tmp_path / "a.csv", ["body", "team"], *rows)
    settings = {"text": "body", "target": "team", "model": {"max_tokens": 7}}
    job = tiny_text.job_for(save(tmp_path / "base"), "classify", table, **settings)
    run, out = trained(tmp_path, job)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(out)
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    scores = model(**tokenizer(TEXTS, padding=True, truncation=True, return_tensors="pt")).logits
    assert [*model.config.id2label.values()] == run.classes
    np.testing.assert_allclose(
        scores.softmax(1).detach(), run.predict(table).probabilities, atol=1e-5
    )


@pytest.mark.parametrize(("family", "resize"), [("resnet", None), ("vit", [24, 12])])
def test_picture_files(family, resize, tmp_path):
    base = tiny.save_model(tmp_path / "base", family, "classify")
    stated = {"image_processor_type": "ConvNextImageProcessor", "size": 16, "crop_pct": 0.8}
    stated |= {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
    (base / "preprocessor_config.json").write_text(json.dumps(stated))
    rng, pictures = np.random.default_rng(0), []
    for label, shape in enumerate([(50, 37, 3), (29, 34), (30, 41, 3)]):
        (folder := tmp_path / "pictures" / str(label)).mkdir(parents=True)
        pictures.append(Image.fromarray(rng.integers(0, 256, shape, np.uint8)))
        pictures[-1].save(folder / "a.png")
    job = tiny_text.job_for(base, "classify", folder.parent, **{"resize": resize} if resize else {})
    run, out = trained(tmp_path, job)
    model = transformers.AutoModelForImageClassification.from_pretrained(out)
    # AutoImageProcessor would need torchvision.
    name = json.loads((tmp_path / "out/preprocessor_config.json").read_text())[
        "image_processor_type"
    ]
    processor = getattr(transformers, f"{name}Pil").from_pretrained(out)
    scores = model(**processor(pictures, return_tensors="pt")).logits
    np.testing.assert_allclose(
        scores.softmax(1).detach(), run.predict(folder.parent).probabilities, atol=2e-3
    )


MODULES = [
    {"path": path, "type": f"sentence_transformers.models.{kind}"}
    for path, kind in {"": "Transformer", "1_Pooling": "Pooling"}.items()
]


def test_a_job_that_starts_from_an_export_pools_as_the_run_did(tmp_path):
    base = tiny_text.save_encoder(tmp_path / "base", **{"modules.json": MODULES})
    (base / "1_Pooling").mkdir()
    (base / POOLING).write_text(json.dumps({"pooling_mode": "cls"}))
    table = tiny_text.write_table(tmp_path / "a.csv", "qa", *zip(TEXTS, TEXTS[::-1], strict=True))
    run, out = trained(tmp_path, tiny_text.job_for(base, "embed", table, text=["q", "a"]))
    job = tiny_text.job_for(out, "embed", table, lr=1e-30, text=["q", "a"])
    singa_py.train(job, tmp_path / "again", threads=1)
    again = singa_py.load(tmp_path / "again").predict(table).values
    np.testing.assert_allclose(again, run.predict(table).values, atol=1e-6)


def test_transformers_ends_an_answer_with_the_token_that_the_chats_taught(tmp_path):
    """As in many base models, the template ends a turn with another token than the model's end."""
    template = tiny_text.TEMPLATE.replace(tiny_text.END, tiny_text.START)
    base = tiny_text.save_decoder(tmp_path / "base", template)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "no"}]
    table = tiny_text.write_table(tmp_path / "a.jsonl", ["messages"], *[[chat]] * 4)
    run, out = trained(tmp_path, tiny_text.job_for(base, "generate", table, steps=60, lr=0.02))
    answer = transformers.pipeline("text-generation", out)(chat[:1], do_sample=False)
    assert answer[0]["generated_text"] == chat and run.sample("a", temperature=0) == "no"


@pytest.mark.slow
@pytest.mark.parametrize(
    "modes", [None, "cls", ["mean_sqrt_len_tokens", "max"], "decoder"], ids=str
)
def test_poolings(modes, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    if modes == "decoder":
        base = tiny_text.save_decoder(tmp_path / "base", template=None)
    else:
        base = tiny_text.save_encoder(tmp_path / "base")
    if modes not in (None, "decoder"):
        (base / "1_Pooling").mkdir()
        (base / POOLING).write_text(json.dumps({"embedding_dimension": 16, "pooling_mode": modes}))
        (base / "modules.json").write_text(json.dumps(MODULES))
    table = tiny_text.write_table(tmp_path / "a.csv", "qa", *zip(TEXTS, TEXTS[::-1], strict=True))
    job = tiny_text.job_for(base, "embed", table, {"max_tokens": 7}, text=["q", "a"])
    run, out = trained(tmp_path, job, "sentence-transformers")
    theirs = library.SentenceTransformer(out).encode(TEXTS)
    np.testing.assert_allclose(theirs, run.predict(table).values, atol=1e-5)
