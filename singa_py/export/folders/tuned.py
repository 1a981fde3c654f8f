"""A finished run of a pretrained model, in transformers' terms: its tensors and its config."""

from typing import Any

import numpy as np

from singa_py import graph
from singa_py.column_names import INPUT
from singa_py.graph.computation import separate_graph
from singa_py.halves import widened
from singa_py.pretrained.families import config_of
from singa_py.pretrained.families.family import Decoder
from singa_py.pretrained.families.vit import Vit
from singa_py.pretrained.tuning import ADAPTER_PARTS, is_adapter, layer_of
from singa_py.use.trained import Trained

Tensors = dict[str, np.ndarray]
_STALE_KEYS = ("auto_map", "_name_or_path", "num_labels", "_num_labels", "transformers_weights")
_LABEL_KEYS = ("id2label", "label2id", "problem_type")


class Tuned:
    def __init__(self, trained: Trained) -> None:
        assert trained.pretrained is not None
        self.trained, self.repository = trained, trained.repository
        self.network = network = trained.pretrained.network
        self.family, self.task, self.adaptation = network.family, network.task, network.adaptation
        # Building the model shows which layers have adapters, and brings in the frozen tensors.
        self.tensors: Tensors = {x: trained.tensors[x] for x in trained.static[0].declarations}
        if quantity := self.adaptation.quantity:
            for name, tensor in self.tensors.items():
                if layer_of(name) == self.family.head[-1]:
                    shift = quantity.shift if name.endswith("bias") else 0.0
                    in_units = widened(tensor).astype(np.float64) * quantity.scale + shift
                    self.tensors[name] = in_units.astype(np.float32)

    def exported_name(self, name: str) -> str:
        """A model that embeds is a bare body, whose names have no prefix."""
        return name.removeprefix(f"{self.family.prefix}.") if self.task == "embed" else name

    @property
    def class_name(self) -> str:
        family = self.family
        if self.task == "embed":
            return f"{family.class_name}Model"
        if self.task == "generate" and isinstance(family, Decoder):
            return family.class_name + family.generator_suffix
        example = "Sequence" if family.reads == "text" else "Image"
        return f"{family.class_name}For{example}Classification"

    @property
    def other_size(self) -> tuple[int, int] | None:
        """For a ViT that was trained on pictures of another size than its own, that size."""
        if not isinstance(family := self.family, Vit):
            return None
        _, height, width = self.trained.description.columns[INPUT].shape
        is_own = family.image_size in ((height, width), height if height == width else None)
        return None if is_own else (height, width)

    def config(self) -> dict[str, Any]:
        dropped, labels = (*_STALE_KEYS, *_LABEL_KEYS), self.adaptation.labels
        config = {key: x for key, x in config_of(self.repository).items() if key not in dropped}
        config |= {"architectures": [self.class_name], "dtype": "float32", "torch_dtype": "float32"}
        if self.task == "generate":
            config["tie_word_embeddings"] = self.adaptation.is_tied
        if labels:
            config["id2label"] = {str(row): label for row, label in enumerate(labels)}
            config["label2id"] = {label: row for row, label in enumerate(labels)}
            is_regression = self.task == "regress"
            config["problem_type"] = (
                "regression" if is_regression else "single_label_classification"
            )
        return config

    def whole(self) -> Tensors:
        """The model's state, with any adapters added to their layers' weights."""
        tensors = {name: x for name, x in self.tensors.items() if not is_adapter(name)}
        for layer, is_adapted in self.network.tuning.is_adapted.items():
            if is_adapted:
                tensors[f"{layer}.weight"] = self._merged(layer)
        for name in [name for name in tensors if name.endswith(".running_mean")]:
            tensors[f"{layer_of(name)}.num_batches_tracked"] = np.zeros((), np.int64)
        if (size := self.other_size) and isinstance(self.family, Vit):
            # transformers' ViT takes only its config's size, unless each call asks it to adapt.
            name = f"{self.family.prefix}.embeddings.position_embeddings"
            with separate_graph() as own:
                table = self.family.positions_for(_constant(tensors[name][0]), size)
                tensors[name] = own.get_value(table)[None]
        return {self.exported_name(name): tensor for name, tensor in tensors.items()}

    def _merged(self, layer: str) -> np.ndarray:
        lora, weight = self.network.tuning.lora, widened(self.tensors[f"{layer}.weight"])
        assert lora is not None
        down, up = (self.tensors[f"{layer}.{part}.weight"] for part in ADAPTER_PARTS)
        with separate_graph() as own:
            factors = [_constant(x.reshape(len(x), -1)) for x in (up, down)]
            change = own.get_value(graph.matmul(*factors) * lora.scale)
        change = change.T if self.family.is_input_first else change.reshape(weight.shape)
        return np.asarray(weight + change)


def _constant(array: np.ndarray) -> graph.Expression:
    return graph.current_graph().add_input(array.shape, widened(array).ravel())
