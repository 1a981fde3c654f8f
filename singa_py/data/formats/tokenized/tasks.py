"""How each task turns one row's texts into ids."""

from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from singa_py.column_names import INPUT, MATCH, TARGET, TYPES
from singa_py.data.formats.tokenized.chat import ASSISTANT, BadExample, Message, messages_of
from singa_py.data.formats.tokenized.tokenizer import CheckpointTokenizer
from singa_py.graph.ops.nn.losses import IGNORED


class Flaw(IntEnum):
    NONE = 0
    CUT = 1
    EMPTY = 2
    NO_ANSWER = 3
    NO_ROOM = 4


Row = tuple[dict[str, list[int]], Flaw]
"""An example's ids by column. One that has none cannot be used."""


class TextTask(Struct, frozen=True):
    """With the tokenizer's files, all that decides a row's ids."""

    name: str
    texts: tuple[str, ...]
    """One column of the table, or two."""
    max_tokens: int
    """Where examples are cut."""
    most_tokens: int
    """The model's positions, which a new prompt and its answer may fill."""
    answer: str | None = None
    """For "generate": the column of the answers."""
    is_chat: bool = False
    has_types: bool = False

    @property
    def is_plain(self) -> bool:
        """For "generate": whether all of a text counts, so that a prompt is only its start."""
        return not (self.answer or self.is_chat)

    def cells(self, with_targets: bool) -> tuple[str, ...]:
        """The table's columns that are read."""
        if not with_targets:
            return self.texts[:1] if self.name == "embed" else self.texts
        return (*self.texts, self.answer) if self.answer else self.texts

    def columns(self, with_targets: bool) -> list[str]:
        """The columns of ids."""
        if self.has_types:
            return [INPUT, TYPES]
        second = {"embed": [MATCH], "generate": [TARGET]}.get(self.name, [])
        return [INPUT, *second] if with_targets else [INPUT]

    def row(self, tokenizer: CheckpointTokenizer, cells: Sequence[str], with_targets: bool) -> Row:
        is_empty = not all(cell.strip() for cell in cells[: len(self.texts)])
        if self.name == "generate":
            if is_empty:
                return {}, Flaw.EMPTY
            if with_targets:
                return self._answered(tokenizer, cells)
            ids = self.prompt(tokenizer, messages_of(cells[0]) if self.is_chat else cells[0])
            return ({INPUT: ids}, Flaw.NONE) if len(ids) < self.most_tokens else ({}, Flaw.NO_ROOM)
        if self.name == "embed":
            parts = [tokenizer.whole([cell], self.max_tokens) for cell in cells]
            row = {name: x.ids for name, x in zip(self.columns(with_targets), parts, strict=True)}
        else:
            parts = [tokenizer.whole(cells, self.max_tokens)]
            row = {INPUT: parts[0].ids} | ({TYPES: parts[0].types} if self.has_types else {})
        if not all(row.values()) or (is_empty and with_targets):
            return {}, Flaw.EMPTY
        is_cut = any(part.is_cut for part in parts)
        return row, Flaw.EMPTY if is_empty else Flaw.CUT if is_cut else Flaw.NONE

    def prompt(self, tokenizer: CheckpointTokenizer, text: str | list[Message]) -> list[int]:
        """The ids that an answer follows. Of a chat, the assistant's last turns are dropped."""
        template = tokenizer.template
        if isinstance(text, str):
            if self.is_plain:
                return tokenizer.opening(text)
            if template is None:
                return tokenizer.opening(text + "\n")
            text = [{"role": "user", "content": text}]
        if template is None:
            raise BadExample("it is a chat, but the model has no chat template. Give a text.")
        asked = [at for at, message in enumerate(text) if message["role"] != ASSISTANT]
        if not asked:
            raise BadExample("the chat has nothing to answer. Add a user's turn.")
        # The template writes any start token itself.
        return list(tokenizer.plain(template.render(text[: asked[-1] + 1], opens_answer=True)).ids)

    def end_ids(self, tokenizer: CheckpointTokenizer) -> list[int]:
        """Where an answer ends. Chats may teach another token for that than the model's own."""
        ends = list(tokenizer.end_ids)
        if self.is_chat and tokenizer.template:
            closing = tokenizer.template.end_of_turn(tokenizer.special.values())
            ends += [number for number, text in tokenizer.special.items() if text == closing]
        return list(dict.fromkeys(ends))

    def _answered(self, tokenizer: CheckpointTokenizer, cells: Sequence[str]) -> Row:
        if self.is_chat:
            ids, labels = _chat(tokenizer, messages_of(cells[0]))
        elif self.answer is None:
            ids = labels = [*tokenizer.opening(cells[0]), tokenizer.end_ids[0]]
        elif cells[1].strip():
            prompt = self.prompt(tokenizer, cells[0])
            answer = [*tokenizer.plain(cells[1]).ids, tokenizer.end_ids[0]]
            ids, labels = prompt + answer, [IGNORED] * len(prompt) + answer
        else:
            return {}, Flaw.NO_ANSWER
        if not (counted := [at for at in range(1, len(ids)) if labels[at] != IGNORED]):
            return {}, Flaw.NO_ANSWER
        if not (kept := [at for at in counted if at < self.max_tokens]):
            return {}, Flaw.NO_ROOM
        # Each token predicts the next one, and those after the last label affect nothing.
        row = {INPUT: ids[: kept[-1]], TARGET: labels[1 : kept[-1] + 1]}
        return row, Flaw.CUT if len(kept) < len(counted) else Flaw.NONE


def _chat(tokenizer: CheckpointTokenizer, messages: list[Message]) -> tuple[list[int], list[int]]:
    """A chat's ids, and the same with IGNORED outside the assistant's turns."""
    if tokenizer.template is None:
        raise BadExample(
            "it is a chat, but the model has no chat template. Name a model that has one, as most "
            'with "Instruct" in their names do, or give a column of prompts and one of answers.'
        )
    if not any(x["role"] == ASSISTANT and x["content"].strip() for x in messages):
        return [], []
    text, spans = tokenizer.template.with_answers(messages, tokenizer.special.values())
    encoded, labels = tokenizer.plain(text), []
    for token, (start, stop) in zip(encoded.ids, encoded.offsets, strict=True):
        while spans and spans[0].stop <= start:
            del spans[0]
        labels.append(token if spans and stop > spans[0].start else IGNORED)
    return list(encoded.ids), labels
