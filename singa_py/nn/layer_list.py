"""The model of a job file: layers that name their inputs, and a loss on the last."""

import difflib
import itertools
import re
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from singa_py.column_names import INPUT, MASK, TARGET
from singa_py.graph import Expression
from singa_py.graph.ids import Ids
from singa_py.kernels.matmul.sparse_product import SparseBatch
from singa_py.nn import (
    activation_layers,
    image_layers,
    layers,
    rbm,
    recurrent_layers,
    sequence_layers,
    table_layers,
)
from singa_py.nn.layer import Layer
from singa_py.nn.losses import ContrastiveDivergence, Loss, Net, Terms
from singa_py.nn.scope import Scope
from singa_py.nn.time_pool import TimePool
from singa_py.tensor import Table

AnyLayer = (
    layers.Linear
    | layers.Embedding
    | layers.OneHot
    | table_layers.EmbeddingBag
    | table_layers.PiecewiseLinear
    | table_layers.Scale
    | activation_layers.Relu
    | activation_layers.Relu6
    | activation_layers.LeakyRelu
    | activation_layers.Elu
    | activation_layers.Softplus
    | activation_layers.Silu
    | activation_layers.Gelu
    | activation_layers.Tanh
    | activation_layers.Sigmoid
    | activation_layers.Sin
    | activation_layers.Cos
    | activation_layers.Erf
    | activation_layers.Softmax
    | activation_layers.Cumsum
    | activation_layers.StopGradient
    | layers.Dropout
    | layers.GaussianNoise
    | layers.Flatten
    | layers.Add
    | layers.Concat
    | layers.LayerNorm
    | layers.RmsNorm
    | layers.GroupNorm
    | layers.InstanceNorm
    | layers.BatchNorm
    | image_layers.Conv2d
    | image_layers.Conv1d
    | image_layers.ConvTranspose2d
    | image_layers.ConvTranspose1d
    | image_layers.MaxPool2d
    | image_layers.MaxPool1d
    | image_layers.AvgPool2d
    | image_layers.AvgPool1d
    | image_layers.AdaptiveAvgPool2d
    | image_layers.AdaptiveAvgPool1d
    | image_layers.AdaptiveMaxPool2d
    | image_layers.AdaptiveMaxPool1d
    | image_layers.Upsample
    | image_layers.Pad
    | image_layers.Transpose
    | image_layers.LocalResponseNorm
    | recurrent_layers.Lstm
    | recurrent_layers.Gru
    | sequence_layers.Positions
    | sequence_layers.Attention
    | sequence_layers.Transformer
    | TimePool
    | rbm.Rbm
)


class LayerMisfit(ValueError):
    """The layer at `position` of the job's list does not fit its inputs or the loss."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


class LayerList:
    """A layer's name defaults to its position, and its input to the layer before, or column x.

    `embeddings` offers a layer for each column of ids. If no layer of the job reads such a column,
    its embedding is put first, and its output is concatenated with x.
    `readers` says which columns the model reads, and with which layers.
    """

    def __init__(
        self,
        stated: Sequence[Layer],
        loss: Loss,
        columns: Collection[str],
        embeddings: Mapping[str, Layer],
    ) -> None:
        self._loss, self._is_masked = loss, MASK in columns
        self.layers: dict[str, Layer] = {}
        self.readers: dict[str, list[Layer]] = {}
        added = _implicit_embeddings(stated, embeddings, has_x=INPUT in columns)
        self._first = -len(added)
        x = (added[-1].name or INPUT) if added else INPUT
        self.joined = x if added else None
        """The layer that the job's layers read in place of x, if embeddings were put first."""
        previous = x
        for position, layer in enumerate([*added, *stated], self._first):
            name, inputs = layer.name or str(position), layer.inputs or (previous,)
            if position >= 0:
                inputs = tuple(x if source == INPUT else source for source in inputs)
            if name in self.layers or name in columns:
                raise LayerMisfit(position, f"an earlier layer or a column is also named {name!r}")
            for source in inputs:
                _check_known(position, "input", source, [*self.layers, *columns])
                if source in embeddings and not isinstance(layer, layers.IdReader):
                    raise LayerMisfit(position, f"{source!r} holds ids, which need an embedding")
                if source in columns:
                    self.readers.setdefault(source, []).append(layer)
            if layer.tie:
                _check_known(position, "layer to tie to", layer.tie, list(self.layers))
            if isinstance(loss, ContrastiveDivergence) and position < len(stated) - 1:
                layer = replace(layer, frozen=True)
            self.layers[name], previous = replace(layer, name=name, inputs=inputs), name
        used = {previous, *(x for layer in self.layers.values() for x in layer.inputs or ())}
        self._last = len(stated) - 1
        for source in loss.reads:
            if source != TARGET:  # a missing target column has a message of its own
                _check_known(self._last, "loss's target", source, [*self.layers, *columns])
                used.add(source)
        for position, name in enumerate(self.layers, self._first):
            if name not in used:
                raise LayerMisfit(position, f"no later layer has {name!r} among its `inputs`")

    @property
    def reads_time(self) -> bool:
        """Whether examples of two axes are (time, features)."""
        if not self.reads_length:
            return any(layer._reads_time for layer in self.layers.values())
        before = itertools.takewhile(
            lambda x: not image_layers.reads_length(x), self.layers.values()
        )
        return any(x._reads_time or isinstance(x, image_layers.Transpose) for x in before)

    @property
    def reads_length(self) -> bool:
        """Whether any layer takes (channels, length)."""
        return any(map(image_layers.reads_length, self.layers.values()))

    def output(self, batch: Table, scope: Scope) -> Expression:
        return self._forward(scope)[0]

    def _forward(self, scope: Scope) -> tuple[Expression, Net]:
        values: dict[str, Expression] = {}

        def value(source: str) -> Expression:
            if source not in values:
                x = scope._column(source)
                # A token that is one number is a vector of one feature.
                values[source] = x[:, None] if x.dim.lengths and len(x.dim.shape) == 1 else x
            return values[source]

        def read(source: str, layer: Layer) -> Expression | Ids | SparseBatch:
            if isinstance(layer, layers.IdReader) and source not in self.layers:
                return scope._once(("ids", source), lambda: scope.ids(source))
            takes_sparse = isinstance(layer, layers.Linear) and not layer.transpose
            if takes_sparse and (rows := scope._call.inputs.sparse(source)):
                return rows
            return value(source)

        for position, (name, layer) in enumerate(self.layers.items(), self._first):
            ties = len(scope._call.declarations.ties)
            try:
                values[name] = layer(scope, *(read(source, layer) for source in layer.inputs or ()))
            except (ValueError, IndexError) as error:
                # The batch size in the message is that of a sample, not the job's.
                raise LayerMisfit(position, re.sub(r" x batch \d+", "", str(error))) from error
            if layer.tie and scope._call.may_declare and len(scope._call.declarations.ties) == ties:
                raise LayerMisfit(position, f"it has no tensor in common with {layer.tie!r} to tie")
        # This loss includes the sigmoid, which is more exact, so a final one is not applied twice.
        if self._loss.applies_sigmoid and isinstance(layer, activation_layers.Sigmoid):
            name = (layer.inputs or ())[0]
        return values[name], Net(layer, value)

    def __call__(self, batch: Table, scope: Scope) -> Terms:
        output, net = self._forward(scope)
        return self._terms(output, scope, net) | {"output": output}

    def _terms(self, output: Expression, scope: Scope, net: Net) -> Terms:
        try:
            terms = self._loss.terms(output, scope, net)
        except ValueError as error:
            raise LayerMisfit(self._last, str(error)) from error
        if self._is_masked:
            mask = scope._column(MASK)
            terms = {name: term * mask for name, term in terms.items()}
        return terms


def embedding_name(column: str) -> str:
    """The name of the layer that is put first for a column of ids."""
    return f"{column}_embedding"


def _implicit_embeddings(
    stated: Sequence[Layer], embeddings: Mapping[str, Layer], has_x: bool
) -> list[Layer]:
    """The layers to put first. The job's layers read the last of these in place of x."""
    read = {
        *(stated[0].inputs or [INPUT]),
        *(name for layer in stated for name in layer.inputs or ()),
    }
    unread = {embedding_name(column): column for column in embeddings if column not in read}
    if not unread or INPUT not in read:
        return []
    added = [
        replace(embeddings[column], name=name, inputs=(column,)) for name, column in unread.items()
    ]
    joined = (INPUT, *unread) if has_x else tuple(unread)
    if len(joined) > 1:
        added.append(layers.Concat(name="x_and_embeddings", inputs=joined))
    return added


def _check_known(position: int, what: str, name: str, known: list[str]) -> None:
    if name not in known:
        near = difflib.get_close_matches(name, known, n=1, cutoff=0)
        hint = f" (the nearest is {near[0]!r})" if near else ""
        raise LayerMisfit(position, f"its {what} {name!r} is not known before it{hint}")
