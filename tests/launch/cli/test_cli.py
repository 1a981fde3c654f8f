import subprocess
import sys


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "singa_py", "train", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("Usage: singa-py train [OPTIONS] [JOB]")
    assert "click" in imported
    assert not imported & {"numpy", "numba", "zmq", "mpi4py", "rich"}
