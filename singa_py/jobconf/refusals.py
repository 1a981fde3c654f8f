"""What SINGA took and we do not. It is found before parsing, which would only call it unknown."""

from singa_py.jobconf.outline import Entry

_OLDER = (
    "this is the schema of SINGA before v0.3. Move the fields of model { } to the top, write "
    "test_freq, disp_freq, train_one_batch { alg: }, learning_rate { } and init { }, and read "
    "the data with a kRecordInput layer. docs/guides/singa.md lists the changes."
)
_OLDER_FIELDS = {
    *("test_frequency", "display_frequency", "checkpoint_frequency", "validation_frequency"),
    *("lr_change", "init_method", "pcd_k", "rbmvis_conf", "rbmhid_conf"),
}
_IN_PYTHON = (
    "Write the model as a Python function, for model.python in a TOML job (docs/guides/models.md)."
)
_USER_CODE = {
    "layer": ("layer", _IN_PYTHON),
    "init": ("initialiser", "Use a built-in type, or load the values with checkpoint_path."),
    "updater": ("updater", "Use a built-in type, such as kSGD or kAdam."),
    "learning_rate": ("rate", "Use a built-in type; kFixedStep can follow any list of rates."),
    "train_one_batch": ("algorithm", f"Use alg: kBP, kBPTT or kCD. {_IN_PYTHON}"),
}
_NEW_STORE = (
    "is deprecated. Write the data with `singa-py convert DATA -o FILE.bin`, and read it with a "
    "kRecordInput layer."
)
_SAMPLES = (
    "is for sampling text, which is no training job. Train the model, then run "
    "`singa-py sample RUN` on its run folder."
)
_CONNECTS = (
    "joins the parts of a partitioned net, and here every worker has the whole net. Remove it, "
    "and let its readers name its source."
)
_LAYERS = {
    "kShardData": _NEW_STORE,
    "kLMDBData": _NEW_STORE,
    "kMnist": "is deprecated. Remove it, and give kRecordInput a mean_value and a std_value.",
    "kRGBImage": "is deprecated. Use kRecordInput with a mean_file, and then kImagePreprocess.",
    "kLabel": "is deprecated. Remove it, and give the loss the input layer as its second source.",
    "kRNNDummy": _SAMPLES,
    "kCharRNNOutput": _SAMPLES,
    "kDummy": "is for SINGA's own tests. Remove it.",
    "kBM": "computes nothing in SINGA. Use kCudnnBM, which needs no GPU here.",
    **dict.fromkeys(("kSlice", "kConcate", "kSplit", "kBridgeSrc", "kBridgeDst"), _CONNECTS),
}


def first_refusal(entries: list[Entry]) -> tuple[Entry, str] | None:
    """An extension is blamed last, since the user_type beside it says more."""
    for entry in entries:
        parent = str(entry.key[-4]) if len(entry.key) > 2 else ""
        if entry.name in _OLDER_FIELDS or (not parent and entry.name in ("model", "alg")):
            return entry, _OLDER
        if entry.name in ("user_type", "user_alg") and parent in _USER_CODE:
            kind, cure = _USER_CODE[parent]
            return (
                entry,
                f"{entry.value} is a user-defined C++ {kind}, which cannot run here. {cure}",
            )
        if (parent, entry.name) == ("layer", "type") and entry.value in _LAYERS:
            return entry, f"{entry.value} {_LAYERS[entry.value]}"
    for entry in entries:
        if entry.name.startswith("["):
            return entry, "an extension holds the settings of user-defined C++ code. Remove it."
    return None
