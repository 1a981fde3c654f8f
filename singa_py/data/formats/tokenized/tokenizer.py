"""A checkpoint's tokenizer, with no padding or truncation of its own.

Texts are encoded one at a time. The library's batches would start threads, after which a fork of
this process could hang.
"""

import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from singa_py.data.formats.tokenized.chat import BadExample, ChatTemplate
from singa_py.errors import JobError
from singa_py.hub import Repository

if TYPE_CHECKING:
    import tokenizers

_CONFIG = "tokenizer_config.json"


def library() -> Any:
    try:
        import tokenizers
    except ImportError:
        raise JobError(
            "A pretrained model's texts need the package tokenizers. "
            "Install it with: pip install 'singa-py[pretrained]'"
        ) from None
    return tokenizers


def stated_limit(files: Repository, task: str) -> float:
    """The length at which transformers cuts a text, or sentence-transformers for "embed"."""
    stated = files.json(_CONFIG).get("model_max_length")
    if task == "embed":
        stated = files.json("sentence_bert_config.json").get("max_seq_length") or stated
    return stated if isinstance(stated, int | float) and stated > 0 else math.inf


class TokenIds(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool


class CheckpointTokenizer:
    def __init__(self, files: Repository, task: str) -> None:
        self.files = files
        self._settings = files.json("special_tokens_map.json") | {
            key: value for key, value in files.json(_CONFIG).items() if value
        }
        self.backend = _backend(files)
        self.backend.no_padding()
        self.backend.no_truncation()
        _follow_class(self.backend, files.json(_CONFIG))
        if task == "embed" and files.json("sentence_bert_config.json").get("do_lower_case"):
            normalizers = library().normalizers
            steps = [normalizers.Lowercase(), self.backend.normalizer]
            self.backend.normalizer = normalizers.Sequence([x for x in steps if x is not None])
        self.special = {
            number: token.content
            for number, token in self.backend.get_added_tokens_decoder().items()
            if token.special
        }

    def named_tokens(self) -> dict[str, str]:
        """The texts of bos_token, eos_token and the like, where the files name them."""
        named = {key: x for key, x in self._settings.items() if key.endswith("_token")}
        texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in named.items()}
        return {key: text for key, text in texts.items() if isinstance(text, str)}

    @functools.cached_property
    def end_ids(self) -> list[int]:
        """The tokens at which an answer ends. The first is the one that training appends."""
        ends = [self.backend.token_to_id(self.named_tokens().get("eos_token", ""))]
        generation = self.files.json("generation_config.json")
        stated = generation.get("eos_token_id", self.files.json("config.json").get("eos_token_id"))
        ends += stated if isinstance(stated, list) else [stated]
        if not (found := [number for number in ends if isinstance(number, int)]):
            raise self.files.error("names no end token. Add eos_token_id to its config.json.")
        return found

    @functools.cached_property
    def template(self) -> ChatTemplate | None:
        source = self.files.texts.get("chat_template.jinja") or self._settings.get("chat_template")
        if isinstance(source, list):
            source = {each.get("name"): each.get("template") for each in source}.get("default")
        return ChatTemplate(source, self.named_tokens(), self.files.error) if source else None

    def _encoded(self, *texts: str, adds_special: bool) -> "tokenizers.Encoding":
        try:
            "".join(texts).encode()
        except UnicodeEncodeError:
            raise BadExample("its text is not valid Unicode. Save it as UTF-8.") from None
        second = texts[1] if texts[1:] else None
        return self.backend.encode(texts[0], second, add_special_tokens=adds_special)

    def plain(self, text: str) -> "tokenizers.Encoding":
        """With no special token added."""
        return self._encoded(text, adds_special=False)

    def opening(self, text: str) -> list[int]:
        """A text that something will follow: with any start token, but no end token."""
        encoded = self._encoded(text, adds_special=True)
        ids, owners = list(encoded.ids), list(encoded.sequence_ids)
        while text and owners and owners[-1] is None:
            del ids[-1], owners[-1]
        return ids

    def whole(self, texts: Sequence[str], limit: int) -> TokenIds:
        """One text or a pair, with special tokens. Of a pair, the longer text is cut first."""
        encoded = self._encoded(*texts, adds_special=True)
        ids, types = encoded.ids, encoded.type_ids
        if len(ids) <= limit:
            return TokenIds(ids, types, False)
        # The library's truncation would also build every pair of pieces that did not fit.
        owners = encoded.sequence_ids
        places = [[at for at, x in enumerate(owners) if x == text] for text in range(len(texts))]
        room = limit - len(ids) + sum(map(len, places))
        kept = [at for at, owner in enumerate(owners) if owner is None]
        from_left = self._settings.get("truncation_side") == "left"
        for own, count in zip(places, _shares([*map(len, places)], room), strict=True):
            kept += own[len(own) - count :] if from_left else own[:count]
        kept.sort()
        return TokenIds([ids[at] for at in kept], [types[at] for at in kept], True)


def _shares(lengths: list[int], room: int) -> list[int]:
    if len(lengths) == 1:
        return [room]
    shorter = min(*lengths, room // 2)
    return [shorter, room - shorter] if lengths[0] <= lengths[1] else [room - shorter, shorter]


def _backend(files: Repository) -> "tokenizers.Tokenizer":
    """From tokenizer.json, or from the vocabularies that older checkpoints have instead."""
    steps, texts = library(), files.texts
    if not (name := next(filter(texts.get, ("tokenizer.json", "vocab.txt", "merges.txt")), None)):
        raise files.lacking("tokenizer.json", "Save its tokenizer there, with transformers.")
    try:
        whole = texts.get("tokenizer.json") or _from_vocabulary(files).to_str()
        backend: tokenizers.Tokenizer = steps.Tokenizer.from_str(whole)
    except Exception as error:  # the library has no class of its own for errors
        raise files.error(f"has a damaged {name} ({error}). Restore the file.") from None
    return backend


def _from_vocabulary(files: Repository) -> Any:
    steps = library()
    if pieces := files.texts.get("vocab.txt"):
        lines = pieces.removesuffix("\n").split("\n")
        vocabulary = {line.removesuffix("\r"): at for at, line in enumerate(lines)}
        return steps.BertWordPieceTokenizer(vocabulary)
    lines = files.texts["merges.txt"].splitlines()
    merges = [tuple(line.split()) for line in lines if line and not line.startswith("#version")]
    tokenizer = steps.ByteLevelBPETokenizer(vocabulary := files.json("vocab.json"), merges)
    # The special tokens of GPT-2 and of RoBERTa, which their vocabularies do not mark.
    names = ("<|endoftext|>", "<s>", "</s>", "<pad>", "<unk>", "<mask>")
    tokenizer.add_special_tokens([name for name in names if name in vocabulary])
    if "<mask>" in vocabulary:
        ends = [(name, vocabulary[name]) for name in ("</s>", "<s>")]
        tokenizer.post_processor = steps.processors.RobertaProcessing(*ends)
    return tokenizer


def _follow_class(backend: "tokenizers.Tokenizer", settings: dict[str, Any]) -> None:
    """Where transformers overrules tokenizer.json. An export must get the same ids there."""
    steps, name = library(), str(settings.get("tokenizer_class")).removesuffix("Fast")
    if isinstance(backend.normalizer, steps.normalizers.BertNormalizer):
        backend.normalizer.lowercase = settings.get("do_lower_case", backend.normalizer.lowercase)
    elif name == "GPT2Tokenizer":
        has_space = bool(settings.get("add_prefix_space"))
        backend.pre_tokenizer = steps.pre_tokenizers.ByteLevel(add_prefix_space=has_space)
    elif name == "LlamaTokenizer" and getattr(backend.model, "byte_fallback", False):
        scheme = "always" if settings.get("legacy") else "first"
        scheme = "never" if settings.get("add_prefix_space") is False else scheme
        backend.normalizer = steps.normalizers.Sequence([])
        backend.pre_tokenizer = steps.pre_tokenizers.Metaspace("▁", scheme, split=False)
