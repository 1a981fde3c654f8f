"""Code that nobody here wrote. `benchmarks.modules.transformers_families` tries more of it."""

import numpy as np
import pytest
import torch

from singa_py.pytorch.importer import import_module, state_of
from tests.pytorch.running import onnx_output

families = pytest.importorskip(
    "benchmarks.modules.transformers_families", reason="needs the extra `peers`"
)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.MAIN)
def test_a_class_of_transformers_imports_with_its_dropout_and_its_loss(name):
    module, columns = families.build(name), families.examples(name)
    program = import_module(module, columns, own_loss=True)
    assert not program.crosses_examples or name == "resnet"
    assert ("labels" in program.output_columns) == (name == "t5")  # its decoder reads them
    others = families.examples(name, rows=9)
    with torch.no_grad():
        expected = module.eval()(**{key: torch.tensor(x) for key, x in others.items()}).logits
    np.testing.assert_allclose(onnx_output(program, state_of(module), others), expected, atol=1e-5)
