"""The answers of a run whose task is "generate"."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from singa_py.column_names import INPUT
from singa_py.data.examples import Examples
from singa_py.data.feed import Feed
from singa_py.data.formats.tokenized.chat import BadExample, checked_messages
from singa_py.data.formats.tokenized.encoding import TokenEncoding
from singa_py.errors import JobError
from singa_py.nn.scope import ModelCall, Scope
from singa_py.random import Stream
from singa_py.use.conform import dataset_of
from singa_py.use.decoding import Decoding
from singa_py.use.sampling import Sampler
from singa_py.use.trained import Trained

_FEWEST_PREDICTED_TOKENS = 256
_INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


class Answers:
    def __init__(self, trained: Trained, encoding: TokenEncoding) -> None:
        assert trained.pretrained is not None
        self._trained, self._task, self._tokenizer = trained, encoding.task, encoding.tokenizer
        self._ends = set(self._task.end_ids(self._tokenizer))
        self._decoding = Decoding(trained.pretrained.network, self._new_scope)

    def _new_scope(self) -> Scope:
        description = self._trained.description
        blank = dataset_of(description, {k: x.blank(1) for k, x in description.columns.items()})
        (model, weights), feed = self._trained.built_for(blank), Feed(blank, np.arange(1), 1)
        call = ModelCall(feed, model.declarations, weights.parameters, {}, None, True, False)
        return Scope(call, Stream(0))

    def _tokens(self, prompt: list[int], sampler: Sampler) -> Iterator[int]:
        """Up to and with the end token, unless the length or the model's positions run out."""
        ids, known = list(prompt), self._tokenizer.backend.get_vocab_size()
        for number in range(min(sampler.length, self._task.most_tokens - len(prompt))):
            # A model may have spare rows, which stand for no token.
            scores = self._decoding.scores_after(ids)[:known]
            if not np.isfinite(scores).all():
                raise JobError("The model's scores are not finite. Train it at a lower rate.")
            ids.append(sampler.draw(scores, number))
            yield ids[-1]
            if ids[-1] in self._ends:
                return

    def _decoded(self, ids: list[int]) -> str:
        return str(self._tokenizer.backend.decode([x for x in ids if x not in self._ends]))

    def predict(self, examples: Examples) -> tuple[np.ndarray, list[str]]:
        """The likeliest token at each step, for each prompt in x. Also returns remarks."""
        axis = self._trained.description.columns[INPUT].time_axis
        most = max(_FEWEST_PREDICTED_TOKENS, axis.longest if axis else 0)
        answers, unfinished = [], []
        for row, prompt in enumerate(examples.ragged(INPUT).split()):
            ids = list(self._tokens(prompt.tolist(), Sampler(most)))
            answers.append(self._decoded(ids))
            if ids[-1] not in self._ends:
                unfinished.append(row)
        notes = []
        if unfinished:
            notes.append(
                f"{len(unfinished):,} answer(s) are cut, as they did not end within {most:,} "
                f"tokens or the model's limit, the first on {examples.place(unfinished[0], True)}."
            )
        return np.array(answers, object), notes

    def stream(self, prompt: Any, sampler: Sampler) -> Iterator[str]:
        """The prompt is checked at once. A model of plain text continues it, and so repeats it."""
        ids = self._prompt_ids(prompt)
        return self._pieces(ids if self._task.is_plain else [], self._tokens(ids, sampler))

    def _pieces(self, start: list[int], tokens: Iterator[int]) -> Iterator[str]:
        """A token may hold part of a character, which is kept back until it is whole."""
        ids, shown = list(start), 0
        for token in tokens:
            ids.append(token)
            if piece := self._decoded(ids).rstrip(_INCOMPLETE)[shown:]:
                shown += len(piece)
                yield piece
        if rest := self._decoded(ids)[shown:]:
            yield rest

    def _prompt_ids(self, prompt: Any) -> list[int]:
        task = self._task
        try:
            if not isinstance(prompt, str):
                prompt = checked_messages(prompt)
            elif not (prompt.strip() or task.is_plain):
                raise JobError("This model answers a prompt. Give one, with --prompt.")
            # With nothing to continue, a text begins where another has ended.
            ids = task.prompt(self._tokenizer, prompt) or self._tokenizer.end_ids[:1]
        except BadExample as problem:
            raise JobError(f"The prompt cannot be used: {problem}") from None
        if len(ids) >= task.most_tokens:
            raise JobError(
                f"The prompt has {len(ids):,} tokens, which leaves no room for its answer: the "
                f"model takes {task.most_tokens:,}. Shorten it."
            )
        return ids
