"""Translates a SINGA layer into the keys of an entry of model.layers."""

from singa_py.jobconf.block import Block, Keys, Placed

_GRU_WEIGHTS = [f"weight_{source}{gate}" for source in "ih" for gate in "zrn"]
_TENSORS = {
    "linear": ["weight", "bias"],
    "conv2d": ["weight", "bias"],
    "embedding": ["weight"],
    "batch_norm": ["weight", "bias", "running_mean", "running_var"],
    "gru": [*_GRU_WEIGHTS, "bias_z", "bias_r", "bias_n"],
}


def translate(layer: Block) -> Keys:
    match layer["type"]:
        case "kInnerProduct":
            ignore_bias_term(conf := layer.require("innerproduct_conf"))
            transpose = {"transpose": True} if conf["transpose"] else {}
            return {"type": "linear", "units": conf.placed("num_output"), **transpose}
        case "kConvolution" | "kCConvolution" | "kCudnnConv":
            ignore_bias_term(conf := layer.require("convolution_conf"))
            conf.ignore("workspace_byte_limit", "it is a hint for cuDNN")
            return {"type": "conv2d", "filters": conf.placed("num_filters"), **_window(conf)}
        case "kPooling" | "kCPooling" | "kCudnnPool":
            return _pooling(layer)
        case "kLRN" | "kCudnnLRN":
            conf = layer["lrn_conf"]
            keys = conf.renamed(size="local_size", alpha="alpha", beta="beta", k="knorm")
            return {"type": "local_response_norm", **keys}
        case "kActivation" | "kCudnnActivation":
            conf = layer["activation_conf"]
            if conf["type"] == "STANH":
                problem = "STANH computes nothing in SINGA. Use a layer of type kSTanh."
                raise conf.error("type", problem)
            return {"type": conf["type"].lower()}
        case "kSoftmax" | "kCudnnSoftmax":
            return {"type": "softmax"}
        case "kReLU":
            if layer["relu_conf"]["negative_slope"]:
                layer["relu_conf"].ignore("negative_slope", "SINGA does not use it either")
            return {"type": "relu"}
        case "kSigmoid":
            return {"type": "sigmoid"}
        case "kSTanh":
            return {"type": "tanh", "scale": 1.7159047, "slope": 0.66666667}
        case "kDropout":
            return {"type": "dropout", "p": layer["dropout_conf"].placed("dropout_ratio")}
        case "kEmbedding":
            conf = layer.require("embedding_conf")
            return {"type": "embedding", **conf.renamed(rows="vocab_size", units="feature_dim")}
        case "kOneHot":
            conf = layer["onehot_conf"]
            classes = conf.placed("vocab_size", conf.require("vocab_size"))
            return {"type": "one_hot", "classes": classes}
        case "kGRU":
            return _gru(layer)
        case "kCudnnBM":
            return {"type": "batch_norm", "momentum": 1.0}
        case "kImagePreprocess":
            cure = "Put it right after a kRecordInput or kCSVInput layer."
        case "kRBMVis" | "kRBMHid":
            cure = "It is trained by alg: kCD. To use its weights here, use kInnerProduct."
        case _:
            cure = "Change the srclayers of the layer that reads it."
    raise layer.error("type", f"{layer['type']} cannot be between the input and the loss. {cure}")


def tensor_names(keys: Keys) -> list[str]:
    """The names of a translated layer's tensors, in the order of SINGA's `param` blocks."""
    return _GRU_WEIGHTS if keys.get("bias") is False else _TENSORS.get(keys["type"], [])


def ignore_bias_term(conf: Block) -> None:
    if not conf["bias_term"]:
        conf.ignore("bias_term", "SINGA adds the bias whatever it says")


def _window(conf: Block) -> Keys:
    def sizes(name: str) -> Placed:
        if name in conf:
            return conf.placed(name)
        down, across = conf[f"{name}_y"], conf[f"{name}_x"]
        return conf.placed(f"{name}_x", down if down == across else [down, across])

    return {"kernel": sizes("kernel"), "stride": sizes("stride"), "padding": sizes("pad")}


def _pooling(layer: Block) -> Keys:
    conf = layer["pooling_conf"]
    keys = {"type": f"{conf['pool'].lower()}_pool2d", **_window(conf)}
    if keys["padding"].value and layer["type"] == "kPooling":
        raise layer.error("type", "kPooling cannot pad. Use kCPooling.")
    if keys["padding"].value and (layer["type"], conf["pool"]) == ("kCudnnPool", "AVG"):
        keys["count_padding"] = False
    return keys


def _gru(layer: Block) -> Keys:
    conf, has_bias = layer.require("gru_conf"), len(layer["param"]) > len(_GRU_WEIGHTS)
    if conf["bias_term"] != has_bias:
        conf.ignore("bias_term", "the number of param blocks decides")
    units = conf.placed("dim_hidden")
    return {"type": "gru", "units": units, "separate_gates": True, "bias": has_bias}
