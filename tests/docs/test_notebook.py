"""Runs the guide's notebook in a real kernel, and then cells that only a kernel can try."""

import os
import subprocess
import sys

import pytest

from tests.docs.pages import DOCS, ROOT

nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
NOTEBOOK = DOCS / "guides/experiment-loop.ipynb"
FURTHER_CELLS = {
    "broken": """\
def broken(batch, scope):
    return hidden_layer(scope, None)
singa_py.train(job(1) | {"model": {"python": broken}}, "runs/broken")""",
    # Jupyter's button signals the kernel's whole process group.
    "interrupted": """\
import os, signal
def press(line):
    os.killpg(0, signal.SIGINT) if line["step"] == 32 else None
assert os.getpgid(0) == os.getpid()
singa_py.train(job(10**5), "runs/interrupted", workers=2, on_metrics=press)""",
}


def test_the_notebook_stores_no_output():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(NOTEBOOK, 4)
    trained = next(cell for cell in notebook.cells if "workers=2" in cell.source)
    report = notebook.cells[-1]
    further = {
        name: nbformat.v4.new_code_cell(source, metadata={"tags": ["raises-exception"]})
        for name, source in FURTHER_CELLS.items()
    }
    notebook.cells += further.values()
    nbclient.NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)

    (bar,) = [output.data for output in trained.outputs if output.output_type == "display_data"]
    assert '<progress value="80" max="80"' in bar["text/html"]
    assert "step 64 validation" in bar["text/plain"]
    printed = "".join(output.get("text", "") for output in trained.outputs)
    assert "2 workers" in printed and "digest" in printed and "step 16" not in printed
    assert report.outputs[-1].data["text/html"].startswith("<iframe sandbox")

    error = further["broken"].outputs[-1]
    assert error.ename == "JobError"
    assert '"Cell In[2]", line 5, in hidden_layer' in error.evalue
    assert "line 2, in broken\n    return hidden_layer(scope, None)" in error.evalue

    assert further["interrupted"].outputs[-1].ename == "KeyboardInterrupt"
    command = [sys.executable, "-m", "singa_py", "eval", "runs/interrupted"]
    evaluated = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "accuracy" in evaluated.stdout and "step" in evaluated.stderr
