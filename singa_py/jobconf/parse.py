"""Parses a job.conf into a Block, or explains what is wrong, with its line and column."""

import re
from difflib import get_close_matches
from typing import Any

from google.protobuf import text_format

from singa_py.errors import JobError
from singa_py.jobconf.block import Block, Document, FieldPosition
from singa_py.jobconf.schema import job_class

_SYNTAX = 'Write fields as key: value, blocks as key { ... }, and strings in "quotes".'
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
    "param": ("parameter", "Remove its type and user_type."),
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


def parse(document: Document, text: str) -> Block:
    if refusal := _first_unsupported(document.entries):
        raise JobError(f"{document.place(refusal[0].key)}: {refusal[1]}")
    message = job_class()()
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        raise JobError(_explain(document, error, message.DESCRIPTOR)) from None
    job = Block(document, message)
    job.check_required()
    return job


def _first_unsupported(entries: list[FieldPosition]) -> tuple[FieldPosition, str] | None:
    """The first feature of SINGA that is not supported, and what to use instead.

    This runs before parsing, which would only call the field unknown. Extensions and kUser
    types are reported last, because the user_type beside one gives a better message.
    """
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
        if entry.name in ("type", "alg") and str(entry.value).startswith("kUser"):
            return entry, f"{entry.value} stands for user-defined C++ code. Use a built-in type."
    return None


def _explain(document: Document, error: Any, root: Any) -> str:
    at = error.GetLine() or 1, error.GetColumn() or 1
    # The library's message starts with the position, and sometimes with the whole line.
    reason = re.sub(r"^[\d:]+ : ('.*': )?", "", str(error))[:200].rstrip(".")
    earlier = [entry for entry in document.entries if (entry.line, entry.column) <= at]
    if earlier and (problem := _name_problem(earlier[-1], root, reason)):
        return f"{document.place(earlier[-1].key)}: {problem}"
    return f"{document.file}:{at[0]}:{at[1]}: syntax error: {reason}. {_SYNTAX}"


def _name_problem(entry: FieldPosition, message: Any, reason: str) -> str | None:
    """The message for a wrong field name or enum value, or None for a syntax error."""
    for name in entry.key[:-2:2]:
        field = message.fields_by_name.get(name)
        if not (message := field and field.message_type):
            return None
    if f'no field named "{entry.name}"' in reason:
        known = list(message.fields_by_name)
        return f"unknown field.{_hint(entry.name, known)} The fields here are {', '.join(known)}."
    if "should not have multiple" in reason:
        return "stated twice. Remove one."
    field = message.fields_by_name.get(entry.name)
    wrong = re.search(r"has no value (?:named|with number) (.*)", reason)
    if field and field.enum_type and wrong:
        known = list(field.enum_type.values_by_name)
        return f"{wrong[1]} is not known.{_hint(wrong[1], known)} Use {', '.join(known)}."
    return None


def _hint(word: str, known: list[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[near[0]]}?" if near else ""
