"""What `lint-imports` cannot see of the source tree."""

from collections import Counter
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
TOP = ["singa_py", "workers", "server", "launch", "configs", "benchmarks", "tests"]


def test_no_folder_holds_more_than_twenty_python_files():
    counts = Counter(path.parent for top in TOP for path in (CHECKOUT / top).rglob("*.py"))
    assert len(counts) > len(TOP)
    assert {folder: count for folder, count in counts.items() if count > 20} == {}
