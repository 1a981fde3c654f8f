"""Generating text beside transformers, which loads a run's export as float32 and as bfloat16.

Any LoRA is merged into that. Each side takes the likeliest token, and goes on past the end token.
"""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

import singa_py
from benchmarks.harness import markdown
from benchmarks.harness.command import BenchmarkError
from singa_py.export.command import export
from singa_py.use.decoding import Decoding

_PROMPT = "name[Blue Spice], eatType[pub], area[riverside]"
_TOKENS = 48
Generate = Callable[[list[int], int], list[int]]


def _ours(decoding: Decoding, prompt: list[int], count: int) -> list[int]:
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(decoding.scores_after(ids).argmax()))
    return ids


def _theirs(model: Any, prompt: list[int], count: int) -> list[int]:
    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return list(model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist())


def _timed(generate: Generate, prompt: list[int], count: int) -> tuple[float, list[int]]:
    start, ids = time.perf_counter(), generate(prompt, count)
    return time.perf_counter() - start, ids


def race_generation(run: Path, scratch: Path, cores: int, rounds: int) -> None:
    """Time the prompt and each further token, at their best."""
    torch.set_num_threads(cores)
    answers = singa_py.load(run)._answers
    if answers is None:
        raise BenchmarkError('the task of the job must be "generate"')
    ids = answers._prompt_ids(_PROMPT)
    sides: dict[str, Generate] = {"singa-py": partial(_ours, answers._decoding)}
    export(run, folder := scratch / "decoder", "transformers")
    for dtype in "float32", "bfloat16":
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
        sides[f"transformers, {dtype}"] = partial(_theirs, model)
    times: dict[str, list[tuple[float, float, float]]] = {name: [] for name in sides}
    texts = {}
    for name, generate in rounds * [*sides.items()]:
        # Another text comes between, so that no side finds the prompt in its cache.
        generate(ids[:0:-1], 2)
        first, _ = _timed(generate, ids, 1)
        generate(ids[:0:-1], 1)
        whole, texts[name] = _timed(generate, ids, _TOKENS)
        times[name].append((first, (whole - first) / (_TOKENS - 1), whole))
    best = {name: [min(x) for x in zip(*own, strict=True)] for name, own in times.items()}
    names = "", f"Prompt of {len(ids)}, ms", "Token, ms", "Our speed on a token"
    markdown.heads(*names, f"On the prompt and {_TOKENS}", "Same tokens", right={1, 2, 3, 4})
    for name, (first, each, whole) in best.items():
        speeds = each / best["singa-py"][1], whole / best["singa-py"][2]
        figures = f"{1000 * first:.0f}", f"{1000 * each:.1f}", *(f"{x:.2f}" for x in speeds)
        markdown.row(name, *figures, "yes" if texts[name] == texts["singa-py"] else "no")
