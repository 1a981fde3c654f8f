"""A stored module as a model function, with the job's loss on its output."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from singa_py import graph
from singa_py.column_names import MASK
from singa_py.data.encoding import Encoding
from singa_py.errors import JobError
from singa_py.graph import Expression
from singa_py.graph.op import Shape
from singa_py.job.building.description import Description, ModuleForm
from singa_py.job.building.targets import with_heads
from singa_py.nn.initial import Constant
from singa_py.nn.losses import BinaryCrossEntropy, Loss, Net, Terms
from singa_py.nn.model import Function, Model
from singa_py.nn.scope import Scope
from singa_py.pytorch.function import ModuleFunction
from singa_py.pytorch.program import ModuleProgram, decode
from singa_py.run.files import DESCRIPTION, PROGRAM, SOURCES
from singa_py.tensor import Table

_KEEP_CLASS_AXIS = {"add", "div", "log_softmax", "mul", "reshape", "softmax", "sub", "tanh"}
_FOR_PICTURES = ("conv", "upsample")


def module_function(program: ModuleProgram) -> ModuleFunction:
    """The stored tensors replace these zeros. Only a class that `init_from` lacks keeps them."""
    return ModuleFunction(program, lambda name: Constant(0.0))


def function_of_run(folder: Path, description: Description, loss: Loss | None) -> Function:
    """The model of a finished run."""
    path, form = folder / SOURCES / PROGRAM, description.module
    assert form is not None
    try:
        if hashlib.sha256(content := path.read_bytes()).hexdigest() != form.program:
            raise ValueError(f"it is not the one that {DESCRIPTION} describes")
        program = decode(content)
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise JobError(
            f"Cannot use {path}: {cause}. Restore it, or repeat the run's `singa-py train` command."
        ) from None
    return model_function(program, loss, form, description.encoding, description.columns)


def model_function(
    program: ModuleProgram,
    stated: Loss | None,
    form: ModuleForm,
    encoding: Encoding,
    columns: Collection[str],
) -> Function:
    module = module_function(program)
    if stated is None:
        return module
    loss = with_heads(stated, encoding)

    def with_loss(batch: Table, scope: Scope) -> Terms:
        output = module.output(batch, scope)
        if isinstance(stated, BinaryCrossEntropy):
            output = _before_sigmoid(output)
        if (axis := form.class_axis) is not None:
            others = [other for other in range(len(output.dim.shape)) if other != axis]
            output = graph.transpose(output, [*others, axis])
        terms = loss.terms(output, scope, Net(None, scope.input))
        if MASK in columns and MASK not in form.arguments:
            mask = scope.input(MASK)
            terms = {name: term * mask for name, term in terms.items()}
        return terms | {"output": output}

    return with_loss


def _before_sigmoid(output: Expression) -> Expression:
    """This loss includes the sigmoid, so one that ends the module must not be applied twice."""
    nodes = output._graph._nodes
    node = nodes[output._number]
    while node.op.name in ("reshape", "index") and nodes[node.inputs[0]].dim.size == node.dim.size:
        node = nodes[node.inputs[0]]
    if node.op.name != "sigmoid":
        return output
    return graph.reshape(output._graph._expression(node.inputs[0]), output.dim.shape)


def axes_lacking(output: Shape, target: Shape) -> list[int]:
    """The axes of an example's output without which it has the target's shape."""

    def sizes(shape: Shape) -> list[int]:
        return [size for size in shape if size > 1]

    without = [(*output[:axis], *output[axis + 1 :]) for axis in range(len(output))]
    return [axis for axis, rest in enumerate(without) if sizes(rest) == sizes(target)]


def axis_of_last_layer(model: Model) -> int | None:
    """The axis of the output along which the last layer's units or channels lie, if that shows."""
    nodes = model.sample_graph._nodes
    assert model.sample_output is not None
    node = output = nodes[model.sample_output]
    while node.op.name in _KEEP_CLASS_AXIS:
        node = max((nodes[i] for i in node.inputs), key=lambda x: x.dim.floats)
    shape = output.dim.shape
    if node.op.name == "linear" and node.dim.shape[-1] == shape[-1]:
        return len(shape) - 1
    return 0 if node.op.name.startswith(_FOR_PICTURES) and node.dim.shape == shape else None
