"""Runs measured cases of the core API: core-cases.json, or the file that SINGA_PY_CASES names."""

import json
import os
from pathlib import Path

import pytest

from tests.core_cases import (
    container_cases,
    exponential_cases,
    graph_cases,
    philox_cases,
    select_cases,
    tensor_cases,
)

FILE = Path(os.environ.get("SINGA_PY_CASES") or Path(__file__).with_name("core-cases.json"))
FAMILIES = {
    "exponential": exponential_cases.check,
    "philox": philox_cases.check,
    "graph": graph_cases.check,
    "tensor": tensor_cases.check,
    "select": select_cases.check,
    "container": container_cases.check,
}
CASES = [c for c in json.loads(FILE.read_text())["cases"] if c["id"].partition(".")[0] in FAMILIES]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case(case):
    FAMILIES[case["id"].partition(".")[0]](case)
