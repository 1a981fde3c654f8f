"""The objective of a phase: a loss, an accuracy, or an RBM's reconstruction."""

from typing import NamedTuple

from singa_py.jobconf import params
from singa_py.jobconf.block import Block, Keys
from singa_py.jobconf.layers import ignore_bias_term
from singa_py.jobconf.phases import Phase

LOSSES = ("kSoftmaxLoss", "kCudnnSoftmaxLoss", "kEuclideanLoss")


class Objective(NamedTuple):
    layers: list[Block]
    """The SINGA layers that it replaces. Messages name the first."""
    keys: Keys
    """The keys of model.loss."""
    source: Block
    """The layer whose output it measures."""
    labels: Block | None = None
    target: Block | None = None


def of_loss(phase: Phase, layer: Block, copies: int) -> Objective:
    """SINGA sums over the `copies` of an unrolled loss, so our mean is scaled to match."""
    source, other = phase.sources(layer, 2)
    if layer["type"] == "kEuclideanLoss":
        if copies > 1:
            raise layer.error("type", "an unrolled net predicts characters. Use kSoftmaxLoss.")
        keys: Keys = {"type": "mse", "reduction": "sum", "gradient_scale": 0.5}
        return Objective([layer], keys, source, target=other)
    conf = layer["softmaxloss_conf"]
    keys = {"type": "cross_entropy", "ties": "last", "top_k": conf.placed("topk")}
    if (scale := conf["scale"] * copies) != 1:
        keys |= dict.fromkeys(("scale", "accuracy_scale"), conf.placed("scale", scale))
    return Objective([layer], keys, source, labels=other)


def of_accuracy(phase: Phase, layer: Block, trained: Objective) -> Objective:
    """The training loss with this layer's top k. A softmax before it is dropped: ranks stay."""
    source, labels = phase.sources(layer, 2)
    layers = [layer]
    if source["type"] in ("kSoftmax", "kCudnnSoftmax") and source["name"] != trained.source["name"]:
        layers.append(source)
        [source] = phase.sources(source, 1)
    keys = trained.keys | {"top_k": layer["argsort_conf"].placed("topk")}
    return Objective(layers, keys, source, labels=labels)


def of_rbm(phase: Phase, hidden: Block, batch: Block) -> Objective:
    [visible] = phase.sources(hidden, 1)
    if visible["type"] != "kRBMVis":
        raise hidden.error("srclayers", "must be the kRBMVis layer.")
    others = [layer for layer in phase.sources(visible, 2) if layer != hidden]
    if len(others) != 1:
        raise visible.error("srclayers", "must be its input and the kRBMHid layer.")
    keys = {"type": "contrastive_divergence", "steps": batch["cd_conf"].placed("cd_k")}
    return Objective([visible, hidden], keys, others[0])


def rbm_layer(visible: Block, hidden: Block, shared: params.Params) -> Keys:
    """SINGA's kRBMVis and kRBMHid layers as one `rbm` layer."""
    (weight, visible_bias), (tied, bias) = params.of_layer(visible, 2), params.of_layer(hidden, 2)
    if not (name := shared.owner(weight)["name"]) or shared.owner(tied)["name"] != name:
        raise tied.error("share_from", "must name the weight of the kRBMVis layer.")
    below, above = visible.require("rbm_conf"), hidden.require("rbm_conf")
    if below["hdim"] != above["hdim"]:
        raise above.error("hdim", f"must be that of the kRBMVis layer, {below['hdim']}.")
    ignore_bias_term(below)
    ignore_bias_term(above)
    tensors = {"weight": weight, "visible_bias": visible_bias, "bias": bias}
    keys = {"type": "rbm", "name": hidden["name"], "units": above.placed("hdim")}
    if above["gaussian"]:
        keys["gaussian"] = True
    return keys | {"tensors": {key: shared.keys(param) for key, param in tensors.items()}}
