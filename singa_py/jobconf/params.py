"""Translates the `param` blocks: names, initial values, scales and sharing."""

import math
from collections import Counter
from collections.abc import Iterable

from singa_py.jobconf.block import Block, Keys, Placed


def of_layer(layer: Block, count: int) -> list[Block]:
    params: list[Block] = layer["param"]
    if len(params) != count:
        problem = f"{layer['type']} takes {count} param block(s) here, not {len(params)}."
        raise layer.error("param", problem)
    return params


class Params:
    """The params of the training net. Call `keys` in layer order: the first use declares one."""

    def __init__(self, layers: Iterable[Block], trained: Iterable[Block]) -> None:
        self._named: dict[str, Block] = {}
        for param in (param for layer in layers for param in layer["param"] if param["name"]):
            if self._named.setdefault(param["name"], param) is not param:
                raise param.error(
                    "name", "another param has this name. To share one, use share_from."
                )
        self._uses = Counter(self.owner(p)["name"] for layer in trained for p in layer["param"])
        self._declared: set[str] = set()

    def owner(self, param: Block) -> Block:
        asked = param
        for _ in range(len(self._named) + 1):
            if not (name := param["share_from"]):
                return param
            if name not in self._named:
                raise param.error("share_from", f'the training net has no param "{name}".')
            param = self._named[name]
        raise asked.error(
            "share_from", "the params share from one another in a circle. Give one an init."
        )

    def keys(self, param: Block) -> Placed:
        owner = self.owner(param)
        if param["share_from"]:
            for field in ("init", "lr_scale", "wd_scale"):
                param.ignore(field, "a shared param takes its owner's")
        keys: Keys = {"name": name} if (name := owner["name"]) else {}
        if name in self._declared:
            return Placed(keys, param.place())
        keys["init"] = owner.placed("init", _initial(owner))
        for key, field in {"lr_scale": "lr_scale", "decay_scale": "wd_scale"}.items():
            if owner[field] != 1:
                keys[key] = owner.placed(field)
        if name:
            self._declared.add(name)
            if self._uses[name] > 1:  # SINGA averages the gradients of the uses
                keys["gradient_scale"] = 1 / self._uses[name]
        return Placed(keys, param.place())


def _initial(param: Block) -> Keys:
    init = param["init"]
    if "type" not in init:
        param.ignore("init", "it has no type, so the param must be loaded")
        return {"type": "loaded"}
    kind, scale = init["type"], init["value"]
    if kind == "kConstant":
        return {"type": "constant", "value": init.placed("value")}
    if kind.startswith("kGaussian"):
        keys = {"type": "normal", "mean": init.placed("mean"), "std": init.placed("std")}
    else:
        keys = {"type": "uniform", "low": init.placed("low"), "high": init.placed("high")}
    if kind == "kUniformSqrtFanIn":
        scale *= math.sqrt(3)
    if scale != 1:
        keys["scale"] = init.placed("value", scale)
    if "Fan" in kind:
        keys["fan"] = "in_out" if kind.endswith("Out") else "in"
    return keys
