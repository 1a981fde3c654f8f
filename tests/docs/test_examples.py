"""Runs the Python examples of each page in order, in a folder that holds the page's files.

A block is a file if its first line is a comment with just its name, such as `# model.py`.
"""

import re
from pathlib import Path

import pytest

from singa_py.graph import current_graph

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize(
    "page",
    [
        "guides/graph.md",
        "guides/models.md",
        "guides/using.md",
        "reference/random.md",
        "reference/tensors.md",
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    current_graph().reset()
    blocks = re.findall(
        r"^```python\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE
    )
    assert any("assert" in block for block in blocks)
    namespace = {"__name__": "examples"}
    for block in blocks:
        if named := re.match(r"# (\w+\.py)\n", block):
            Path(named[1]).write_text(block)
        else:
            exec(compile(block, page, "exec"), namespace)
