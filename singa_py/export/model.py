"""A finished run as an ONNX model that gives what `predict` gives."""

import msgspec
import numpy as np
from onnx import ModelProto, TensorProto

from singa_py.export.builder import Builder, NotExportable, Initializer, Value
from singa_py.export.inputs import NamedFeed
from singa_py.export.translation import translate
from singa_py.graph.computation import separate_graph
from singa_py.use import Run
from singa_py.use.readout import Readout


def onnx_model(run: Run) -> ModelProto:
    trained, readout, b = run._trained, run._readout, Builder()
    if not trained.is_static:
        raise NotExportable(
            "it builds a graph for each grain, and ONNX holds one. If that graph is always the "
            "same, set model.static = true and train again."
        )
    run._need_output()
    with separate_graph():
        with trained.explaining(None):
            (model, weights), feed = trained.static, NamedFeed(b, trained.description)
            output = model.trace(feed, weights.parameters, None).output
        assert output is not None
        scores, *chances = translate(b, readout.nodes(output), feed.value_of, weights.parameters)
    if chances:
        b.output("probabilities", chances[0])
    else:
        _add_values(b, readout, scores)
    b.output("scores", scores)
    facts = {"encoding": trained.description.encoding, "classes": readout.classes}
    metadata = {key: msgspec.json.encode(x).decode() for key, x in facts.items() if x is not None}
    return b.model(metadata)


def _add_values(b: Builder, readout: Readout, scores: Value) -> None:
    values = b.reshape(scores, scores.shape[:-1]) if scores.shape[-1] == 1 else scores
    if readout.quantity is None:
        b.output("values", values)
        return
    # In float32, a large shift would swallow the model's precision.
    wide = b.add("Cast", values, to=TensorProto.DOUBLE)
    scaled = b.add("Mul", wide, Initializer(np.array(readout.quantity.scale), "target_scale"))
    shifted = b.add("Add", scaled, Initializer(np.array(readout.quantity.shift), "target_shift"))
    b.output("values", Value(shifted, values.shape), np.float64)
