"""Translates a SINGA layer into the keys of an entry of model.layers."""

from collections.abc import Callable

from singa_py.jobconf.block import Block, Keys, Placed

_STANH = {"type": "tanh", "scale": 1.7159047, "slope": 0.66666667}
_GRU_WEIGHTS = [f"weight_{source}{gate}" for source in "ih" for gate in "zrn"]
_TENSORS = {
    "linear": ["weight", "bias"],
    "conv2d": ["weight", "bias"],
    "embedding": ["weight"],
    "batch_norm": ["weight", "bias", "running_mean", "running_var"],
    "gru": [*_GRU_WEIGHTS, "bias_z", "bias_r", "bias_n"],
}


def translate(layer: Block) -> Keys:
    if layer["type"] not in _LAYERS:
        cure = {
            "kImagePreprocess": "Put it right after a kRecordInput or kCSVInput layer.",
            "kRBMVis": "It is trained by alg: kCD. To use its weights here, use kInnerProduct.",
            "kRBMHid": "It is trained by alg: kCD. To use its weights here, use kInnerProduct.",
        }.get(layer["type"], "Change the srclayers of the layer that reads it.")
        raise layer.error(
            "type", f"{layer['type']} cannot be between the input and the loss. {cure}"
        )
    return _LAYERS[layer["type"]](layer)


def tensor_names(keys: Keys) -> list[str]:
    """The names of a translated layer's tensors, in the order of SINGA's `param` blocks."""
    return _GRU_WEIGHTS if keys.get("bias") is False else _TENSORS.get(keys["type"], [])


def ignore_bias_term(conf: Block) -> None:
    if not conf["bias_term"]:
        conf.ignore("bias_term", "SINGA adds the bias whatever it says")


def _inner_product(layer: Block) -> Keys:
    conf = layer.require("innerproduct_conf")
    ignore_bias_term(conf)
    transpose = {"transpose": True} if conf["transpose"] else {}
    return {"type": "linear", "units": conf.placed("num_output"), **transpose}


def _window(conf: Block) -> Keys:
    def sizes(name: str) -> Placed:
        if name in conf:
            return conf.placed(name)
        down, across = conf[f"{name}_y"], conf[f"{name}_x"]
        return conf.placed(f"{name}_x", down if down == across else [down, across])

    return {"kernel": sizes("kernel"), "stride": sizes("stride"), "padding": sizes("pad")}


def _convolution(layer: Block) -> Keys:
    conf = layer.require("convolution_conf")
    ignore_bias_term(conf)
    conf.ignore("workspace_byte_limit", "it is a hint for cuDNN")
    return {"type": "conv2d", "filters": conf.placed("num_filters"), **_window(conf)}


def _pooling(layer: Block) -> Keys:
    conf = layer["pooling_conf"]
    keys = {"type": f"{conf['pool'].lower()}_pool2d", **_window(conf)}
    if keys["padding"].value and layer["type"] == "kPooling":
        raise layer.error("type", "kPooling cannot pad. Use kCPooling.")
    if keys["padding"].value and (layer["type"], conf["pool"]) == ("kCudnnPool", "AVG"):
        keys["count_padding"] = False
    return keys


def _response_norm(layer: Block) -> Keys:
    conf = layer["lrn_conf"]
    names = {"size": "local_size", "alpha": "alpha", "beta": "beta", "k": "knorm"}
    return {"type": "local_response_norm"} | {key: conf.placed(n) for key, n in names.items()}


def _relu(layer: Block) -> Keys:
    if layer["relu_conf"]["negative_slope"]:
        layer["relu_conf"].ignore("negative_slope", "SINGA does not use it either")
    return {"type": "relu"}


def _activation(layer: Block) -> Keys:
    conf = layer["activation_conf"]
    if conf["type"] == "STANH":
        raise conf.error("type", "STANH computes nothing in SINGA. Use a layer of type kSTanh.")
    return {"type": conf["type"].lower()}


def _embedding(layer: Block) -> Keys:
    conf = layer.require("embedding_conf")
    sizes = {"rows": conf.placed("vocab_size"), "units": conf.placed("feature_dim")}
    return {"type": "embedding", **sizes}


def _gru(layer: Block) -> Keys:
    conf, has_bias = layer.require("gru_conf"), len(layer["param"]) > len(_GRU_WEIGHTS)
    if conf["bias_term"] != has_bias:
        conf.ignore("bias_term", "the number of param blocks decides")
    units = conf.placed("dim_hidden")
    return {"type": "gru", "units": units, "separate_gates": True, "bias": has_bias}


def _one_hot(layer: Block) -> Keys:
    conf = layer["onehot_conf"]
    return {"type": "one_hot", "classes": conf.placed("vocab_size", conf.require("vocab_size"))}


def _dropout(layer: Block) -> Keys:
    return {"type": "dropout", "p": layer["dropout_conf"].placed("dropout_ratio")}


_LAYERS: dict[str, Callable[[Block], Keys]] = {
    "kInnerProduct": _inner_product,
    **dict.fromkeys(("kConvolution", "kCConvolution", "kCudnnConv"), _convolution),
    **dict.fromkeys(("kPooling", "kCPooling", "kCudnnPool"), _pooling),
    **dict.fromkeys(("kLRN", "kCudnnLRN"), _response_norm),
    **dict.fromkeys(("kActivation", "kCudnnActivation"), _activation),
    **dict.fromkeys(("kSoftmax", "kCudnnSoftmax"), lambda _: {"type": "softmax"}),
    "kReLU": _relu,
    "kSigmoid": lambda _: {"type": "sigmoid"},
    "kSTanh": lambda _: dict(_STANH),
    "kDropout": _dropout,
    "kEmbedding": _embedding,
    "kOneHot": _one_hot,
    "kGRU": _gru,
    "kCudnnBM": lambda _: {"type": "batch_norm", "momentum": 1.0},
}
