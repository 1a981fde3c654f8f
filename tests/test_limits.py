"""Input past a limit of docs/reference/limits.md is refused under a cap on memory and CPU time."""

import gzip
import resource
import subprocess
import sys

import pytest

LINE = "a line is longer than the limit"
ENDLESS = gzip.compress(b"1" * 2**22) * 1024  # one line of 4 GiB
CASES = {
    "table": (gzip.compress(b"a,y\n") + ENDLESS, "init f --target y", LINE),
    "json": (gzip.compress(b'{"y": ') + ENDLESS, "init f --target y", LINE),
    "text": (ENDLESS, "init f --task text", LINE),
    "libsvm": (gzip.compress(b"1 1:2\n") + ENDLESS, "init f", LINE),
    "columns": (b"1," * 2_000_000, "init f --target 0", "more columns than the limit"),
    "key": (b"a." * 30_000 + b"a = 1", "check f", "deeper than the limit"),
    "lists": (b"a = " + b"[" * 300 + b"]" * 300, "check f", "deeper than the limit"),
    "set": (b"", "check f --set " + "a." * 30_000 + "a=1", "deeper than the limit"),
    "job": (b"#" * 2**21, "check f", "over 1 MiB"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
    resource.setrlimit(resource.RLIMIT_DATA, (500 << 20, 500 << 20))


@pytest.mark.parametrize("case", CASES)
def test_a_quick_refusal(tmp_path, monkeypatch, case):
    content, command, message = CASES[case]
    (tmp_path / "f").write_bytes(content)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # each thread's stack counts as data
    monkeypatch.setenv("ARROW_DEFAULT_MEMORY_POOL", "system")  # the others reserve a GiB
    words = [sys.executable, "-m", "singa_py", *command.split()]
    done = subprocess.run(words, cwd=tmp_path, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
