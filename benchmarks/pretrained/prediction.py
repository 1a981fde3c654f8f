"""`predict` beside ONNX Runtime, from a list of texts to their probabilities. For BERT alone."""

import csv
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

import singa_py
from benchmarks.harness import markdown
from benchmarks.harness.command import BenchmarkError
from benchmarks.peers.onnx_bert import fused_classifier
from singa_py.export.command import export
from singa_py.job import load_job

_OURS = "singa-py"
_TEXTS = 1024
_BATCH_TOKENS = 256, 512, 2048
_TOLERANCE = 1e-4
Predict = Callable[[list[str]], Any]


def spread_texts(job_file: Path, count: int = _TEXTS) -> list[str]:
    """From all over the job's test set."""
    data = load_job(job_file).data
    with data.path(str(data.test)).open(newline="") as file:
        texts = [row[str(data.text)] for row in csv.DictReader(file)]
    return texts[:: max(1, len(texts) // count)][:count]


def _session(model: bytes, cores: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = cores
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def _batches(order: np.ndarray, lengths: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """Each has at most so many tokens, with a tenth of padding at most."""
    while len(order):
        padded = lengths[order] * np.arange(1, len(order) + 1)
        fits = (padded <= most) & (padded <= 1.1 * lengths[order].cumsum())
        rows, order = np.split(order, [max(1, int(np.append(fits, False).argmin()))])
        yield rows


def _in_sorted_batches(session: Any, tokenizer: Any, most: int, texts: list[str]) -> np.ndarray:
    encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
    lengths = np.array([*map(len, encoded)], np.int32)
    order, parts = np.argsort(lengths, kind="stable"), []
    for rows in _batches(order, lengths, most):
        ids = np.zeros((len(rows), lengths[rows[-1]]), np.int32)
        is_real = np.arange(ids.shape[1]) < lengths[rows, None]
        ids[is_real] = [*itertools.chain.from_iterable(encoded[row] for row in rows)]
        inputs = {"ids": ids, "types": np.zeros_like(ids), "lengths": lengths[rows]}
        parts += session.run(None, inputs)
    chances: np.ndarray = np.concatenate(parts)[order.argsort()]
    return chances


def predictors(run: Path, scratch: Path, cores: int) -> dict[str, Predict]:
    export(run, folder := scratch / "model", "transformers")
    session, ours = _session(fused_classifier(folder), cores), singa_py.load(run)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_padding()
    sides: dict[str, Predict] = {_OURS: lambda texts: ours.predict(texts).probabilities}
    for most in _BATCH_TOKENS:
        name = f"ONNX Runtime, batches of {most:,} tokens"
        sides[name] = partial(_in_sorted_batches, session, tokenizer, most)
    return sides


def race_predictions(run: Path, texts: list[str], scratch: Path, cores: int, rounds: int) -> None:
    sides = predictors(run, scratch, cores)
    results = {name: predict(texts) for name, predict in sides.items()}
    for name, chances in results.items():
        if not np.allclose(chances, results[_OURS], rtol=_TOLERANCE, atol=_TOLERANCE / 100):
            raise BenchmarkError(f"{name} gives other probabilities than {_OURS}")
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for name, predict in rounds * [*sides.items()]:
        time.sleep(0.2)  # the last side's threads may still be spinning
        start = time.perf_counter()
        predict(texts)
        seconds[name].append(time.perf_counter() - start)
    markdown.heads(f"{len(texts):,} texts", "Texts a second", "Our speed over it", right={1, 2})
    for name, own in seconds.items():
        ratio = median(own) / median(seconds[_OURS])
        markdown.row(name, f"{len(texts) / median(own):.0f}", f"{ratio:.2f}")
