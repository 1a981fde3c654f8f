"""What a family is: the keys of config.json as fields, with transformers' defaults, and methods
that build the model from them."""

from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct

from singa_py.graph import Expression
from singa_py.pretrained.blocks import Block
from singa_py.pretrained.tokens import Keep, Tokens, last_token

Size = Annotated[int, Meta(ge=1, le=2**24)]
Depth = Annotated[int, Meta(ge=1, le=1000)]
Chance = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
OUTPUT_LAYER = "lm_head"


class Family(Struct, frozen=True, kw_only=True):
    architectures: list[str] | None = None
    id2label: dict[int, str | int] | None = None
    initializer_range: Annotated[float, Meta(ge=0)] | None = 0.02

    reads: ClassVar[Literal["text", "pictures"]]
    class_name: ClassVar[str]
    """The start of the names of transformers' classes."""
    prefix: ClassVar[str]
    """The name of the body in a file that also has a head."""
    head: ClassVar[tuple[str, ...]] = ("classifier",)
    """The linear layers that `classify` adds to the body. The last gives the scores."""
    head_has_bias: ClassVar[bool] = True
    is_input_first: ClassVar[bool] = False
    """Whether the body's linear layers store their weights as (inputs, units)."""
    optional: ClassVar[tuple[str, ...]] = ()
    """Linear layers that `classify` reads, but that pretraining may have left out."""
    spare: ClassVar[tuple[str, ...]] = ()
    """Tensors of the body that a task may not read, and that an export still needs."""
    lora_targets: ClassVar[tuple[str, ...]] = ("query", "value")
    fixed: ClassVar[dict[str, Any]] = {
        "quantization_config": None,
        "pruned_heads": {},
        "add_cross_attention": False,
    }
    """Keys that change what the model computes, each with the only value that is implemented."""
    aliases: ClassVar[dict[str, str]] = {}
    """Other names that transformers takes for a key."""
    renamed: ClassVar[dict[str, str]] = {}
    """Parts of tensors' names that differ between the files and transformers 5's modules."""

    def own_name(self, stored: str) -> str:
        """The name here of a tensor in a file, apart from the prefix."""
        for old, new in {"gamma": "weight", "beta": "bias"}.items():
            stored = stored.replace(f"LayerNorm.{old}", f"LayerNorm.{new}")
        for in_file, in_module in self.renamed.items():
            stored = f".{stored}".replace(f".{in_module}.", f".{in_file}.")[1:]
        return stored

    def module_name(self, name: str) -> str:
        """What transformers 5 calls a layer or a tensor once it has loaded it."""
        for in_file, in_module in self.renamed.items():
            name = f"{name}.".replace(f".{in_file}.", f".{in_module}.")[:-1]
        return name

    def spellings(self, name: str) -> list[str]:
        both = dict.fromkeys([name, self.module_name(name)])
        return [*both, *(x.removeprefix(f"{self.prefix}.") for x in both)]


class TextFamily(Family, frozen=True, kw_only=True):
    vocab_size: Size = 30522
    pad_token_id: int | None = None

    reads = "text"
    has_types: ClassVar[bool] = False
    """Whether it tells the two texts of a pair apart by their tokens' types."""

    @property
    def most_tokens(self) -> int:
        raise NotImplementedError

    def hidden(self, model: Block, tokens: Tokens, keep: Keep | None = None) -> Expression:
        """The body's last values, as (time, width). An encoder can `keep` only its first token."""
        raise NotImplementedError

    def classify(self, model: Block, tokens: Tokens, units: int) -> Expression:
        raise NotImplementedError


class Decoder(TextFamily, frozen=True, kw_only=True):
    """A text family in which a token sees only those before it, so that it can generate."""

    tie_word_embeddings: bool = False

    head = ("score",)
    head_has_bias = False
    token_table: ClassVar[str]
    """The embedding's weight, which is also the output layer's if they are tied."""
    generator_suffix: ClassVar[str] = "ForCausalLM"
    fixed = Family.fixed | {"is_causal": True}

    @property
    def has_dropout(self) -> bool:
        """Whether training draws masks, so that equal prefixes get different values."""
        raise NotImplementedError

    def classify(self, model: Block, tokens: Tokens, units: int) -> Expression:
        return model.linear("score", self.hidden(model, tokens, last_token)[0], units, bias=False)


class PictureFamily(Family, frozen=True, kw_only=True):
    num_channels: Size = 3

    reads = "pictures"

    def classify(self, model: Block, pictures: Expression, units: int) -> Expression:
        raise NotImplementedError
