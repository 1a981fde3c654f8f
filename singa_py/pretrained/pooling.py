"""How a text's tokens become one vector, as the files of sentence-transformers say."""

from typing import NamedTuple

from singa_py import graph
from singa_py.graph import Expression
from singa_py.graph.computation import apply
from singa_py.graph.ops.shape.sequences import TokenCounts
from singa_py.hub import POOLING, Repository
from singa_py.pretrained.families.family import Family

MODE_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""Each mode with its key in the older files, in the order in which their results are joined."""
_MODULES = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
_LEAST_SQUARED_NORM = 1e-24


class Pooling(NamedTuple):
    modes: tuple[str, ...]
    normalises: bool

    def of(self, x: Expression) -> Expression:
        vectors = [_pooled(mode, x) for mode in self.modes]
        vector = graph.concat(vectors) if len(vectors) > 1 else vectors[0]
        return normalised(vector) if self.normalises else vector


def _pooled(mode: str, x: Expression) -> Expression:
    match mode:
        case "cls":
            return x[0]
        case "lasttoken":
            return x[-1]
        case "max":
            return graph.max(x, 0)
        case "mean":
            return graph.mean(x, 0)
    assert x.dim.lengths is not None
    return graph.sum(x, 0) / graph.sqrt(apply(TokenCounts(x.dim.lengths), x))


def normalised(vector: Expression) -> Expression:
    return vector / graph.sqrt(graph.maximum(graph.sum(graph.square(vector)), _LEAST_SQUARED_NORM))


def pooling_of(repository: Repository, family: Family) -> Pooling:
    """A model without those files is pooled as sentence-transformers would pool it."""

    def refusal(what: str) -> Exception:
        return repository.error(f"{what}, which singa-py does not implement. Choose another model.")

    modules = [x if isinstance(x, dict) else {} for x in repository.json("modules.json", list)]
    if not modules:
        is_causal = (family.architectures or [""])[0].endswith("ForCausalLM")
        return Pooling(("lasttoken" if is_causal else "mean",), normalises=False)
    found = [(str(x.get("type")).rpartition(".")[2], x.get("path")) for x in modules]
    if found not in (_MODULES[:2], _MODULES):
        raise refusal(f"has the modules {[kind for kind, _ in found]} in modules.json")
    if POOLING not in repository.texts:
        raise repository.error(f"lacks {POOLING}, which its modules.json names. Restore it.")
    settings, stated = (
        repository.json("config_sentence_transformers.json"),
        repository.json(POOLING),
    )
    if (prompt := settings.get("default_prompt_name")) and settings.get("prompts", {}).get(prompt):
        raise refusal(f"puts the prompt {prompt!r} before every text")
    modes = stated.get("pooling_mode") or [x for x, flag in MODE_FLAGS.items() if stated.get(flag)]
    modes = tuple(map(str, modes)) if isinstance(modes, list) else (str(modes),)
    if unknown := [mode for mode in modes if mode not in MODE_FLAGS or mode == "weightedmean"]:
        raise refusal(f"pools by {unknown[0]!r}")
    return Pooling(modes or ("mean",), normalises=len(found) == len(_MODULES))
