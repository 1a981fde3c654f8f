"""What reading the data and tracing the model tell about a job.

A dedicated server is sent this, and so reads no data and builds no model.
"""

import dataclasses
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from singa_py.job.building.axes import Axes
from singa_py.nn.declarations import Declaration, Declarations
from singa_py.nn.initial import Constant, Loaded, Normal, Uniform
from singa_py.nn.metrics import MetricLayout

_INITIALS = {kind.__name__: kind for kind in (Uniform, Normal, Constant, Loaded)}


@dataclass(frozen=True, eq=False)
class Summary:
    declarations: Declarations
    metric_layout: MetricLayout
    describe: Callable[[], dict[str, Any]]
    """Gives the content of model.json. It can be large, so it is made only when needed."""
    floats_per_example: int
    sizes: dict[str, int]
    """The number of examples in each split."""
    fingerprints: dict[str, str]
    """The digests of the data, and of a model's Python code."""
    result_fields: dict[str, Any]
    """What result.json says about the data."""
    remarks: list[str]
    sources: dict[str, str]
    """The text of a model's Python files, by relative path, for the run folder's copy."""
    axes: Axes
    """With `model.init_from`: the tensors' axes that run along the data's names."""
    baselines: dict[str, dict[str, float]]
    """What guessing scores, by held-out set and metric."""
    grain: int
    pretrained: dict[str, Any] | None = None
    """The `Adaptation` of a pretrained model, as plain data."""
    tokens: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    """If the data is ragged: for each split, the tokens of each example, by which work is dealt."""

    @property
    def can_be_sent(self) -> bool:
        """False if the user's code chose initial values that only that code can draw again."""
        return all(
            type(tensor.initial) in _INITIALS.values()
            and all(isinstance(x, int | float) for x in dataclasses.astuple(tensor.initial))
            for tensor in self.declarations.values()
        )

    def encode(self) -> bytes:
        tensors = {
            name: tensor._asdict()
            | {"initial": [type(tensor.initial).__name__, vars(tensor.initial)]}
            for name, tensor in self.declarations.items()
        }
        layout = self.metric_layout
        fields = vars(self) | {
            "declarations": [tensors, self.declarations.ties],
            "metric_layout": [layout.names, layout.rmse_unit, layout.target_units],
            "describe": self.describe(),
            "tokens": {split: counts.tolist() for split, counts in self.tokens.items()},
        }
        return json.dumps(fields, default=float).encode()  # a layer's scale may be NumPy's

    @classmethod
    def decode(cls, encoded: bytes) -> "Summary":
        fields, declarations = json.loads(encoded), Declarations()
        tensors, declarations.ties = fields.pop("declarations")
        for name, tensor in tensors.items():
            kind, arguments = tensor.pop("initial")
            shape = tuple(tensor.pop("shape"))
            declarations[name] = Declaration(shape, _INITIALS[kind](**arguments), **tensor)
        names, *units = fields.pop("metric_layout")
        metric_layout = MetricLayout(names, declarations)
        metric_layout.rmse_unit, metric_layout.target_units = units
        description = fields.pop("describe")
        fields["axes"] = msgspec.convert(fields["axes"], Axes)
        fields["tokens"] = {split: np.array(counts) for split, counts in fields["tokens"].items()}
        return cls(declarations, metric_layout, lambda: description, **fields)
