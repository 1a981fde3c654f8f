"""Runs the tutorial's `sh` and `python` blocks in one shell, as a reader would.

A `text` block is the output of the block before it, in which `...` stands for any text.
"""

import doctest
import json
import re
import shlex
import sys
import tomllib
from itertools import pairwise

import pytest

from tests.docs.pages import DOCS, ROOT, blocks
from tests.training.harness import Command

BLOCKS = blocks(DOCS / "tutorial.md")
END_OF_BLOCK = "<end of block>"


def as_shell(block):
    if block.language == "python":
        return f"python -c {shlex.quote(block.text)}"
    return block.text if block.language == "sh" else ""


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """Stands for the root of a clone. Its `bin` has the commands of an activated environment."""
    clone = tmp_path_factory.mktemp("clone")
    (clone / "configs").symlink_to(ROOT / "configs")
    (clone / "bin").mkdir()
    for name, arguments in (("python", ""), ("singa-py", "-m singa_py")):
        # With `exec`, the tutorial's `kill` reaches the trainer and not a shell around it.
        script = clone / "bin" / name
        script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        script.chmod(0o755)
    return clone


@pytest.fixture(scope="module")
def outputs(clone):
    """What each block of the page printed."""
    lines = [f"cd {shlex.quote(str(clone))}", 'PATH="$PWD/bin:$PATH"']
    for block in BLOCKS:
        lines += [as_shell(block), f"echo '{END_OF_BLOCK}'"]
    with Command("bash", "-e", "-o", "pipefail", "-c", "\n".join(lines)) as shell:
        status, errors = shell.finish()
    assert status == 0, (shell.stdout, errors)
    return shell.stdout.split(f"{END_OF_BLOCK}\n")[:-1]


def test_commands_print_what_the_page_shows(outputs):
    shown = [
        (command.text, block.text, printed)
        for (command, printed), (block, _) in pairwise(zip(BLOCKS, outputs, strict=True))
        if block.language == "text"
    ]
    assert shown
    for command, expected, printed in shown:
        matches = doctest.OutputChecker().check_output(expected, printed, doctest.ELLIPSIS)
        assert matches, f"{command}\nprinted\n{printed}\nbut the page shows\n{expected}"


def test_init_writes_the_job_that_the_page_shows(clone, outputs):
    [shown] = [block.text for block in BLOCKS if block.language == "toml"]
    assert tomllib.loads((clone / "tutorial/digits.toml").read_text()) == tomllib.loads(shown)


def test_the_kill_hits_an_unfinished_run_which_resumes_to_the_same_result(clone, outputs):
    whole, killed = (
        json.loads((clone / "tutorial/runs" / name / "result.json").read_text())
        for name in ("digits", "killed")
    )
    [step] = re.findall(r"resuming runs/killed after step (\S+)", "".join(outputs))
    assert 0 < int(step.replace(",", "")) < whole["steps"]
    assert killed == whole
