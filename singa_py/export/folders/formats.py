"""What each library wants to find in its folder."""

from collections.abc import Callable
from typing import Any, NamedTuple

from singa_py.errors import JobError
from singa_py.export.folders.preprocessing import Files, most_tokens, preprocessing_files
from singa_py.export.folders.tuned import Tensors, Tuned
from singa_py.hub import CONFIG, POOLING, WEIGHTS, is_hub_name
from singa_py.pretrained.families.timm_resnet import TimmResNet
from singa_py.pretrained.pooling import MODE_FLAGS, Pooling
from singa_py.pretrained.tuning import is_adapter, layer_of

_PEFT_TASKS = {"generate": "CAUSAL_LM", "embed": "FEATURE_EXTRACTION"}


class Contents(NamedTuple):
    files: Files
    weights_file: str
    tensors: Tensors
    usage: list[str]
    """Python that loads it, with FOLDER for its path."""


def _auto_class(tuned: Tuned) -> str:
    if tuned.task in ("embed", "generate"):
        return "AutoModel" if tuned.task == "embed" else "AutoModelForCausalLM"
    return f"AutoModelFor{tuned.class_name.rpartition('For')[2]}"


def _for_transformers(tuned: Tuned) -> Contents:
    config = tuned.config()
    if size := tuned.other_size:
        config["image_size"] = size[0] if size[0] == size[1] else size
    files = preprocessing_files(tuned, config) | {CONFIG: config}
    if pooling := tuned.network.pooling:  # a job that starts from this folder must pool alike
        files |= _pooling_files(tuned, pooling)
    usage = [f"model = transformers.{_auto_class(tuned)}.from_pretrained(FOLDER)"]
    return Contents(files, WEIGHTS, tuned.whole(), usage)


def _for_sentence_transformers(tuned: Tuned) -> Contents:
    if tuned.network.pooling is None:
        raise JobError(
            f'The run in {tuned.trained.folder} has the task "{tuned.task}", and '
            'sentence-transformers is for "embed". Use --format transformers.'
        )
    usage = ["model = sentence_transformers.SentenceTransformer(FOLDER)"]
    return _for_transformers(tuned)._replace(usage=usage)


def _pooling_files(tuned: Tuned, pooling: Pooling) -> Files:
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    if pooling.normalises:
        kinds["2_Normalize"] = "Normalize"
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for i, (path, kind) in enumerate(kinds.items())
    ]
    repository = tuned.repository
    (width,) = tuned.trained.description.output_shape or ()
    flags = {flag: mode in pooling.modes for mode, flag in MODE_FLAGS.items()}
    is_lower = bool(repository.json("sentence_bert_config.json").get("do_lower_case"))
    files: Files = {
        "modules.json": modules,
        "sentence_bert_config.json": {
            "max_seq_length": most_tokens(tuned),
            "do_lower_case": is_lower,
        },
        POOLING: {"word_embedding_dimension": width} | flags,
    }
    if "modules.json" in repository.texts:
        own = (POOLING, "config_sentence_transformers.json")
        files |= {name: repository.texts[name] for name in own if name in repository.texts}
    return files


def _for_peft(tuned: Tuned) -> Contents:
    family, adaptation, lora = tuned.family, tuned.adaptation, tuned.network.tuning.lora
    if lora is None or isinstance(family, TimmResNet):
        reason = "began with timm's files" if lora else "has no model.lora, and so no adapter"
        raise JobError(f"The run in {tuned.trained.folder} {reason}. Use --format transformers.")
    assert tuned.trained.pretrained is not None
    base, revision = tuned.trained.pretrained.original, None
    if is_hub_name(base):
        base, _, revision = base.partition("@")

    def in_module(name: str) -> str:
        return tuned.exported_name(family.module_name(name))

    # A kept head is saved too, as its rows may be in another order, or in other units.
    head = family.head if adaptation.labels else ()
    saved = [*(x for x in adaptation.fresh if x not in head), *(x.partition(".")[0] for x in head)]
    tensors = {
        f"base_model.model.{in_module(name)}": tensor
        for name, tensor in tuned.tensors.items()
        if is_adapter(name) or layer_of(name) in (*adaptation.fresh, *head)
    }
    layers = {in_module(x): is_adapted for x, is_adapted in tuned.network.tuning.is_adapted.items()}
    text_task = "SEQ_CLS" if family.reads == "text" else None
    adapter: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": _PEFT_TASKS.get(tuned.task, text_task),
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": lora.rank,
        "lora_alpha": int(lora.alpha) if lora.alpha.is_integer() else lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": _target_modules(layers),
        "modules_to_save": list(dict.fromkeys(saved)) or None,
        "fan_in_fan_out": family.is_input_first,
        "bias": "none",
        "inference_mode": True,
    }
    if adapter["task_type"] is None:
        adapter["auto_mapping"] = {
            "base_model_class": tuned.class_name,
            "parent_library": "transformers",
        }
    config, settings = tuned.config(), 'dtype="float32"'
    files = preprocessing_files(tuned, config) | {"adapter_config.json": adapter}
    if adaptation.labels:
        # Only these have a config.json, as transformers takes a folder with one for a whole model.
        files[CONFIG] = config
        settings = (
            "config=transformers.AutoConfig.from_pretrained(FOLDER), ignore_mismatched_sizes=True"
        )
    if revision:
        settings += f", revision={revision!r}"
    usage = [
        f"base = transformers.{_auto_class(tuned)}.from_pretrained({base!r}, {settings})",
        "model = peft.PeftModel.from_pretrained(base, FOLDER)",
    ]
    if tuned.other_size:
        usage.append("# Call it with interpolate_pos_encoding=True.")
    return Contents(files, "adapter_model.safetensors", tensors, usage)


def _target_modules(is_adapted: dict[str, bool]) -> list[str]:
    """The last part of each name, unless peft would find further layers by it."""
    others = {name.rpartition(".")[2] for name, own in is_adapted.items() if not own}
    others.add("dense")  # an encoder's pooler has one, whether or not the task reads it
    names = [name for name, own in is_adapted.items() if own]
    return sorted({name if (end := name.rpartition(".")[2]) in others else end for name in names})


FOLDER_FORMATS: dict[str, Callable[[Tuned], Contents]] = {
    "transformers": _for_transformers,
    "peft": _for_peft,
    "sentence-transformers": _for_sentence_transformers,
}
