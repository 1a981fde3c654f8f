"""A checkpoint's tensors, mapped from their files, under the names that a family asks for."""

import difflib
import reprlib
from collections.abc import Collection

import numpy as np

from singa_py.graph.op import Shape
from singa_py.halves import is_finite, is_half, widened
from singa_py.hub import CONFIG, Repository, file_digest
from singa_py.mapped import chunks
from singa_py.pretrained.families.family import OUTPUT_LAYER, Decoder, Family
from singa_py.pretrained.tuning import layer_of
from singa_py.run import tensors
from singa_py.run.files import Malformed

OUTPUT_WEIGHT = f"{OUTPUT_LAYER}.weight"
_LEFTOVERS = (
    *("position_ids", "token_type_ids", "attn.bias", "attn.masked_bias", "rotary_emb.inv_freq"),
    *("num_batches_tracked", "pooler.dense.weight", "pooler.dense.bias", "mask_token"),
)
"""The ends of names in a body that hold constants, or that only some tasks read."""


class StoredWeights:
    def __init__(self, repository: Repository, family: Family) -> None:
        self._repository, self._family = repository, family
        self.digests: dict[str, str] = {}
        """Those of the weights' files."""
        found: dict[str, np.ndarray] = {}
        for file, path in repository.weight_files().items():
            try:
                self.digests[file], (stored, _) = file_digest(path), tensors.load(path)
            except (Malformed, OSError) as error:
                raise repository.error(
                    f"has a {file} that cannot be read: {error}. Delete {path.resolve()}, and "
                    "download it again. A clone without Git LFS holds only pointers."
                ) from None
            for name, tensor in stored.items():
                if found.setdefault(family.own_name(name), tensor) is not tensor:
                    raise repository.error(f"holds {name!r} twice. Save the model again.")
        self.tensors = _with_prefix(found, family)
        self.is_tied = isinstance(family, Decoder) and self._tie(family)
        """Whether the output layer's weight is the embedding's."""

    def _tie(self, family: Decoder) -> bool:
        """A file may hold either tied tensor, or both. Two that differ are not tied."""
        if not family.tie_word_embeddings or OUTPUT_WEIGHT not in self.tensors:
            return family.tie_word_embeddings
        output = self.tensors[OUTPUT_WEIGHT]
        table = self.tensors.setdefault(family.token_table, output)
        pairs = zip(map(widened, chunks(table)), map(widened, chunks(output)), strict=True)
        return table.shape == output.shape and all(np.array_equal(*pair) for pair in pairs)

    def take(self, name: str, shape: Shape) -> np.ndarray:
        """The tensor as float32, or as it is stored if that is in 16 bits."""
        error = self._repository.error
        if (tensor := self.tensors.get(name)) is None:
            nearest = difflib.get_close_matches(name, self.tensors, n=1, cutoff=0)
            hint = f" (the nearest is {nearest[0]!r})" if nearest else ""
            raise error(
                f"lacks the tensor {name!r}, which its {CONFIG} calls for{hint}. "
                "Name a whole checkpoint."
            )
        if tensor.shape != shape:
            raise error(
                f"holds {name!r} with shape {tensor.shape}, but its {CONFIG} calls for {shape}. "
                "Name a checkpoint whose files belong together."
            )
        if not is_half(tensor):
            if tensor.dtype.kind != "f":
                raise error(
                    f"holds {name!r} as {tensor.dtype}. Name a model that is not quantised."
                )
            with np.errstate(over="ignore"):
                tensor = tensor.astype(np.float32, copy=False)
        if not all(map(is_finite, chunks(tensor.reshape(-1)))):
            raise error(f"holds NaN or infinity in {name!r}. Name another checkpoint.")
        return tensor

    def remarks(self, used: Collection[str]) -> list[str]:
        """About the tensors of the body that its config has no use for."""
        body = [name for name in self.tensors if name.startswith(f"{self._family.prefix}.")]
        unused = sorted(x for x in body if x not in used and not x.endswith(_LEFTOVERS))
        if not unused:
            return []
        return [f"Its {CONFIG} leaves {len(unused)} tensor(s) unused: {reprlib.repr(unused)}."]


def _with_prefix(found: dict[str, np.ndarray], family: Family) -> dict[str, np.ndarray]:
    """The file of a bare body lacks the prefix."""
    prefix, outside = f"{family.prefix}.", (*family.head, OUTPUT_LAYER)
    if any(name.startswith(prefix) for name in found):
        return found
    return {name if layer_of(name) in outside else prefix + name: x for name, x in found.items()}
