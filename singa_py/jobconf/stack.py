"""Translates one phase's layers, from its input to its objective, into an ordered list."""

from typing import NamedTuple

from singa_py.column_names import INPUT, STANDARD_COLUMNS
from singa_py.jobconf import inputs
from singa_py.jobconf.block import Block, Keys
from singa_py.jobconf.layers import tensor_names, translate
from singa_py.jobconf.objective import Objective
from singa_py.jobconf.phases import Phase

_FLATTENING = ("linear", "softmax")


class TranslatedLayer(NamedTuple):
    layer: Block
    keys: Keys


class LayerStack:
    def __init__(self, phase: Phase, objective: Objective) -> None:
        self.phase, self.objective, self.loss = phase, objective, dict(objective.keys)
        self.layers: dict[str, TranslatedLayer] = {}
        """The translated layers, by their names in the job."""
        self.used = list(objective.layers)
        """The SINGA layers that the translation uses."""
        path = phase.path_to(objective.source)
        first, *rest = [layer["type"] for layer in path]
        is_preprocessed = first != "kCharRNN" and rest[:1] == ["kImagePreprocess"]
        self._start = path[:2] if is_preprocessed else path[:1]
        self.input = inputs.translate(path[0], path[1] if is_preprocessed else None)
        self.used += self._start
        if objective.labels:
            self._check_labels(objective.labels)
        if objective.target:
            self.loss["target"], _ = self._add(phase.path_to(objective.target))
        last, is_vector = self._add(path)
        # A job's loss reads the last layer, and SINGA's loss flattens each example.
        is_rbm = objective.layers[0]["type"] == "kRBMVis"
        if not is_rbm and (not is_vector or last != self._last()):
            self._append(objective.layers[0], {"type": "flatten"}, last, "flat_output")

    def _last(self) -> str:
        return next(reversed(self.layers), INPUT)

    def _add(self, path: list[Block]) -> tuple[str, bool]:
        """Translate `path`. Returns its last layer's name, and whether the output is flat."""
        if path[: len(self._start)] != self._start:
            problem = f'both must start from the layer "{self._start[-1]["name"]}".'
            raise self.objective.layers[0].error("srclayers", problem)
        is_text = self.input.is_text
        source, is_vector = INPUT, is_text or len(self.input.data_keys["shape"].value) == 1
        for layer in path[len(self._start) :]:
            keys = translate(layer)
            if keys["type"] == "gru" and not is_text:
                raise layer.error("type", "kGRU needs the sequences of a kCharRNN layer.")
            if keys["type"] in _FLATTENING and not is_vector:
                source = self._append(layer, {"type": "flatten"}, source, f"{layer['name']}_input")
                is_vector = True
            if keys["type"] in ("embedding", "one_hot"):
                is_vector = is_text
            source = self._append(layer, keys, source, layer["name"])
            self.used.append(layer)
        return source, is_vector

    def _append(self, layer: Block, keys: Keys, source: str, name: str) -> str:
        while name in STANDARD_COLUMNS or (name != layer["name"] and name in self.phase.layers):
            name += "_"
        if name not in self.layers:
            wiring = {} if source == self._last() else {"inputs": [source]}
            self.layers[name] = TranslatedLayer(
                layer, {"type": keys["type"], "name": name} | keys | wiring
            )
        return name

    def _check_labels(self, labels: Block) -> None:
        first = self.input.layer
        if not self.input.is_text:
            fits, wanted = labels == first, f'the input layer "{first["name"]}"'
        else:
            fits = labels["type"] == "kRNNLabel" and self.phase.sources(labels, 1) == [first]
            wanted = f'a kRNNLabel layer on "{first["name"]}"'
        if not fits:
            problem = f"the second gives the labels, so it must be {wanted}."
            raise self.objective.layers[0].error("srclayers", problem)
        self.used.append(labels)


def merged(train: LayerStack, evaluation: LayerStack) -> list[TranslatedLayer]:
    """The layers of both phases as one list. A layer of only one phase gets the key `phase`."""
    layers, ahead = [], list(evaluation.layers)

    def add_evaluation_layer(name: str) -> None:
        layer, keys = evaluation.layers[name]
        if name in train.layers or tensor_names(keys):
            raise layer.error("", "training has no such layer at this place. Give both one net.")
        layers.append(TranslatedLayer(layer, keys | {"phase": "evaluation"}))

    for name, (layer, keys) in train.layers.items():
        if name not in ahead:
            layers.append(TranslatedLayer(layer, keys | {"phase": "train"}))
            continue
        while (other := ahead.pop(0)) != name:
            add_evaluation_layer(other)
        if evaluation.layers[name].keys != keys:
            problem = "it differs from the training layer of this name. Give both one setting."
            raise evaluation.layers[name].layer.error("", problem)
        layers.append(TranslatedLayer(layer, keys))
    for name in ahead:
        add_evaluation_layer(name)
    return layers
