"""Translates a phase's input layer and its preprocessing into keys of [data] and [train]."""

from typing import NamedTuple

from singa_py.jobconf.block import Block, Keys, Placed


class InputLayer(NamedTuple):
    layer: Block
    conf: Block
    """The layer's char_rnn_conf or store_conf."""
    path: Placed
    data_keys: Keys
    """The keys of [data] that must be the same for all splits."""

    @property
    def is_text(self) -> bool:
        return bool(self.layer["type"] == "kCharRNN")


def translate(layer: Block, preprocess: Block | None) -> InputLayer:
    if layer["type"] == "kCharRNN":
        conf = layer.require("char_rnn_conf")
        data_keys = {
            "format": "text",
            "context": conf.placed("unroll_len"),
            "vocabulary": conf.placed("vocab_path", conf.require("vocab_path")),
        }
    else:
        conf = layer.require("store_conf")
        data_keys = _store(layer, conf)
        if preprocess:
            data_keys |= _image(preprocess["rgbimage_conf"])
    return InputLayer(layer, conf, conf.placed("path", conf.require("path")), data_keys)


def batches(source: InputLayer, workers: int) -> Keys:
    """The keys of [train] for the training phase's input."""
    conf = source.conf
    if source.is_text:
        return {"batch": conf.placed("batchsize"), "shuffle": False, "order": "lanes"}
    sizes = conf.require("batchsize")
    if len(sizes) not in (1, workers) or min(sizes) < 1:
        problem = f"give one number above 0, or one for each of the group's {workers} worker(s)."
        raise conf.error("batchsize", problem)
    if len(sizes) == 1 and sizes[0] % workers:
        conf.notice("batchsize", "kept whole, though it does not divide by the workers.")
    keys = {"batch": conf.placed("batchsize", sum(sizes)), "shuffle": False, "order": "wrap"}
    return keys | ({"random_skip": conf.placed("random_skip")} if conf["random_skip"] else {})


def _store(layer: Block, conf: Block) -> Keys:
    backend = "kvfile" if layer["type"] == "kRecordInput" else "textfile"
    if conf["backend"] not in ("", backend):
        raise conf.error(
            "backend",
            f'{layer["type"]} reads "{backend}" here. `singa-py convert DATA -o FILE.bin` writes '
            'a "kvfile" for kRecordInput, and kCSVInput reads a "textfile".',
        )
    conf.ignore("prefetching", "the store is read before the first step")
    if conf["encoded"]:
        conf.ignore("encoded", "records are never decoded as pictures")
    shape = conf.placed("shape", conf.require("shape"))
    keys = {"format": backend, "shape": shape, "normalize": "fixed"}
    if not conf["has_label"]:
        keys["labelled"] = conf.placed("has_label")
    if backend == "textfile":
        keys["delimiters"] = conf.placed("separator")
    for key in ("mean", "std"):
        if f"{key}_file" in conf:
            keys[key] = conf.placed(f"{key}_file")
            conf.ignore(f"{key}_value", f"{key}_file wins")
        elif f"{key}_value" in conf:
            keys[key] = conf.placed(f"{key}_value")
    return keys


def _image(conf: Block) -> Keys:
    conf.ignore("meanfile", "SINGA does not read it either; use store_conf's mean_file")
    fields = {"scale": ("scale", 1), "crop_to": ("cropsize", 0), "flip": ("mirror", False)}
    return {key: conf.placed(name) for key, (name, off) in fields.items() if conf[name] != off}
