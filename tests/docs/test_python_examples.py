"""Runs the Python examples of each page in order, in a folder that holds the page's files.

A block is a file if its first line is a comment with just its name, such as `# model.py`.
"""

import re
from pathlib import Path

import pytest

from singa_py.graph import current_graph
from tests.docs.pages import DOCS, blocks


@pytest.mark.parametrize(
    "page",
    [
        "coming-from-pytorch.md",
        "guides/custom-op.md",
        "guides/graph.md",
        "guides/models.md",
        pytest.param("guides/notebooks.md", marks=pytest.mark.slow),
        "guides/sequences.md",
        "guides/sklearn.md",
        "guides/using.md",
        "reference/random.md",
        "reference/tensors.md",
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    current_graph().reset()
    examples = [text for language, text in blocks(DOCS / page) if language == "python"]
    assert any("assert" in example for example in examples)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    for library in "torch", "mlflow", "optuna":
        if any(f"import {library}" in example for example in examples):
            pytest.importorskip(library)
    namespace = {"__name__": "examples"}
    for example in examples:
        if named := re.match(r"# (\w+\.py)\n", example):
            Path(named[1]).write_text(example)
        else:
            exec(compile(example, page, "exec"), namespace)
