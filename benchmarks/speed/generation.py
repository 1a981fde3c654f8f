"""Generating text beside transformers: `python -m benchmarks.speed.generation RUN`.

RUN is a finished run of the task "generate". transformers loads its export, with any LoRA merged
in, as float32 and as bfloat16. Each side takes the likeliest token, and goes on past the end token.
"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

import singa_py
from benchmarks.harness import markdown
from benchmarks.harness.machine import describe_machine, take_cores
from singa_py.export.command import export
from singa_py.use.decoding import Decoding

Generate = Callable[[list[int], int], list[int]]


def _ours(decoding: Decoding, prompt: list[int], count: int) -> list[int]:
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(decoding.scores_after(ids).argmax()))
    return ids


def _theirs(model: Any, prompt: list[int], count: int) -> list[int]:
    import torch

    ids = torch.tensor([prompt])
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return list(model.generate(ids, attention_mask=torch.ones_like(ids), **settings)[0].tolist())


def _timed(generate: Generate, prompt: list[int], count: int) -> tuple[float, list[int]]:
    start, ids = time.perf_counter(), generate(prompt, count)
    return time.perf_counter() - start, ids


@click.command(context_settings={"show_default": True})
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--prompt", default="name[Blue Spice], eatType[pub], area[riverside]")
@click.option("--tokens", type=click.IntRange(2), default=64)
@click.option("--rounds", type=click.IntRange(1), default=3)
@click.option("--cores", type=click.IntRange(1), default=2)
def main(run: Path, prompt: str, tokens: int, rounds: int, cores: int) -> None:
    """Time the prompt and each further token, at their best. Leave the machine idle meanwhile."""
    take_cores(cores)
    import torch
    import transformers

    torch.set_num_threads(cores)
    answers = singa_py.load(run)._answers
    if answers is None:
        raise click.UsageError('the task of RUN must be "generate".')
    ids = answers._prompt_ids(prompt)
    sides: dict[str, Generate] = {"singa-py": partial(_ours, answers._decoding)}
    times: dict[str, list[tuple[float, float]]] = {}
    texts = {}
    with tempfile.TemporaryDirectory() as scratch:
        export(run, folder := Path(scratch, "model"), "transformers")
        for dtype in "float32", "bfloat16":
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
            sides[f"transformers, {dtype}"] = partial(_theirs, model)
        for _ in range(rounds):
            for name, generate in sides.items():
                # Another text comes between, so that no side finds the prompt in its cache.
                generate(ids[:0:-1], 2)
                first, _ = _timed(generate, ids, 1)
                generate(ids[:0:-1], 1)
                whole, texts[name] = _timed(generate, ids, tokens)
                times.setdefault(name, []).append((first, (whole - first) / (tokens - 1)))
    best = {name: [min(x) for x in zip(*own, strict=True)] for name, own in times.items()}
    click.echo(describe_machine())
    names = "", f"Prompt of {len(ids)}, ms", "Token, ms", "Over singa-py's", "Same tokens"
    markdown.heads(*names, right={1, 2, 3})
    for name, (first, each) in best.items():
        figures = f"{1000 * first:.0f}", f"{1000 * each:.1f}", f"{each / best['singa-py'][1]:.2f}"
        markdown.row(name, *figures, "yes" if texts[name] == texts["singa-py"] else "no")


if __name__ == "__main__":
    main()
