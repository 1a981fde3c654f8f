"""Every rule has a row, which must pass the self-check, and then agree on other examples too."""

import functools
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from singa_py.pytorch.importer import import_module, state_of, supported
from singa_py.pytorch.importer.rules.table import FORMULAS, RULES
from tests.pytorch import rule_rows
from tests.pytorch.rule_rows import GROUPS, Rows, sample_for
from tests.pytorch.running import onnx_output, planned_output


@functools.cache
def imported(group):
    """The module, its program, and the rules and formulas that the import has called."""
    used = set()

    def watched(table):
        def call(function, *args, **kwargs):
            used.add(function)
            return function(*args, **kwargs)

        return mock.patch.dict(table, {k: functools.partial(call, f) for k, f in table.items()})

    torch.manual_seed(0)
    module = Rows(group(), GROUPS[group])
    with watched(RULES), watched(FORMULAS):
        return module, import_module(module, sample_for(GROUPS[group])), used


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS, ids=lambda group: group.__name__)
def test_rows_agree_with_pytorch_in_a_plan_and_in_onnx(group):
    module, program, _ = imported(group)
    columns = sample_for(GROUPS[group], rows=7)
    ours, exported = (
        run(program, state_of(module), columns) for run in (planned_output, onnx_output)
    )
    with torch.no_grad():
        parts = list(module.eval().parts(*map(torch.tensor, columns.values())))
    edges = np.cumsum([part.shape[1] for part in parts])[:-1]
    for name, theirs, own, in_onnx in zip(
        group(), parts, np.hsplit(ours, edges), np.hsplit(exported, edges), strict=True
    ):
        if group is not rule_rows.noise:  # PyTorch draws in evaluation too
            np.testing.assert_allclose(own, theirs, rtol=3e-5, atol=1e-5, err_msg=name)
        np.testing.assert_allclose(in_onnx, own, rtol=1e-4, atol=1e-4, err_msg=f"{name} in ONNX")


@pytest.mark.slow
def test_every_rule_has_a_row():
    used = set().union(*(imported(group)[2] for group in GROUPS))
    assert [name for name, function in (RULES | FORMULAS).items() if function not in used] == []


def test_every_layer_of_torch_nn_has_a_row_or_is_listed_as_missing():
    tried = {type(part).__name__ for group in GROUPS for part in Rows(group(), ()).modules()}
    tried |= {"CosineSimilarity", "PairwiseDistance", "MaxUnpool1d", "MaxUnpool2d"}  # made in a row
    tried |= {"Transformer", "TransformerDecoder", "TransformerDecoderLayer"}  # in `ARCHITECTURES`
    assert {name for name in supported.layers() if not name.startswith("Lazy")} - tried == set()


def test_the_list_of_ops_is_up_to_date():
    page = Path(__file__).resolve().parents[2] / "docs/reference/torch-ops.md"
    assert page.read_text(encoding="utf-8") == supported.page(), "run `make docs`"
