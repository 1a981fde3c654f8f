"""Chats: their messages, and the text that a checkpoint's template makes of them."""

import contextlib
import json
import reprlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from singa_py.errors import JobError

Message = dict[str, str]
ASSISTANT = "assistant"
_EXAMPLE = '[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]'
_MARK = "\U0010fffd"  # a character for private use, which stands for an answer


class BadExample(ValueError):
    """What is wrong with one example, and the cure. The caller knows its place."""


def is_chat(cell: str) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(turns := json.loads(cell), list) and any(
            isinstance(turn, dict) for turn in turns
        )
    return False


def messages_of(cell: str) -> list[Message]:
    """The turns of a chat that is written as JSON."""
    try:
        turns = json.loads(cell)
    except (ValueError, RecursionError):
        turns = cell
    return checked_messages(turns)


def checked_messages(turns: object) -> list[Message]:
    if not isinstance(turns, list):
        raise BadExample(f"{reprlib.repr(turns)} is not a list of messages, such as {_EXAMPLE}.")
    return [_message(turn) for turn in turns]


def _message(turn: Any) -> Message:
    given = {k: v for k, v in turn.items() if v is not None} if isinstance(turn, dict) else {}
    parts = given.get("content")
    if isinstance(parts, list) and all(isinstance(x, dict) and "text" in x for x in parts):
        given["content"] = "".join(str(part["text"]) for part in parts)
    if "role" in given and (others := sorted(given.keys() - {"role", "content", "name"})):
        raise BadExample(
            f"a message has {others[0]!r}, and only its role, content and name can be read. "
            "Remove it, or write it into the content."
        )
    if not given.keys() >= {"role", "content"} or not all(type(x) is str for x in given.values()):
        raise BadExample(f"{reprlib.repr(turn)} needs a role and a text, as in {_EXAMPLE}.")
    return given


def _refuse(message: str) -> None:
    raise BadExample(f"the model's chat template refuses it: {reprlib.repr(message)}")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    """A stranger wrote it, so it runs in Jinja's sandbox.

    It is given no clock, as a text's ids must not depend on the day.
    """

    def __init__(
        self, source: str, tokens: dict[str, str], error: Callable[[str], JobError]
    ) -> None:
        import jinja2.ext
        import jinja2.sandbox

        class Generation(jinja2.ext.Extension):
            """Some templates put this tag around the assistant's turns. It prints its body."""

            tags = {"generation"}  # noqa: RUF012

            def parse(self, parser: Any) -> Any:
                next(parser.stream)
                return parser.parse_statements(("name:endgeneration",), drop_needle=True)

        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
        )
        sandbox.filters["tojson"] = _to_json
        known = {**tokens, "raise_exception": _refuse, "tools": None, "documents": None}
        self._error = error
        try:
            self._template = sandbox.from_string(source, known)
        except Exception as problem:
            raise self._failure(problem) from None

    def _failure(self, problem: Exception) -> JobError:
        return self._error(f"has a chat template that fails: {problem!r}. Correct it, in a copy.")

    def render(self, messages: Sequence[Message], opens_answer: bool) -> str:
        try:
            return self._template.render(messages=messages, add_generation_prompt=opens_answer)
        except BadExample:
            raise
        except Exception as problem:  # a template can raise whatever Python's operators do
            raise self._failure(problem) from None

    def with_answers(
        self, messages: Sequence[Message], special: Iterable[str]
    ) -> tuple[str, list[range]]:
        """The whole text, and where each assistant's turn lies, with the token that ends it.

        Stock templates do not mark those turns, so the chat is also rendered without them.
        """
        text = self.render(messages, opens_answer=False)
        answers = [x["content"] for x in messages if x["role"] == ASSISTANT]
        first, *following = self._around_answers(messages)
        at, spans = len(first), []
        for answer, after in zip(answers, following, strict=False):
            spellings = answer, answer.strip(), answer.lstrip("\n")
            written = next((x for x in spellings if text.startswith(x + after, at)), None)
            if written is None:
                break
            spans.append(range(at, at + len(written) + len(_closing(after, special))))
            at += len(written) + len(after)
        if len(spans) != len(answers) or at != len(text):
            raise BadExample(
                "the model's chat template rewrites an assistant's turn, so its tokens cannot be "
                "told from the others. Remove the example, or use another model."
            )
        return text, spans

    def end_of_turn(self, special: Iterable[str]) -> str:
        """The special token that ends an assistant's turn, or else an empty text."""
        chat = [{"role": role, "content": "."} for role in ("user", ASSISTANT)]
        return _closing(self._around_answers(chat)[-1], special).lstrip()

    def _around_answers(self, messages: Sequence[Message]) -> list[str]:
        marked = [x | {"content": _MARK} if x["role"] == ASSISTANT else x for x in messages]
        return self.render(marked, opens_answer=False).split(_MARK)


def _closing(text: str, special: Iterable[str]) -> str:
    """The special token with which `text` begins, and any spaces before it."""
    rest = text.lstrip()
    token = max((x for x in special if rest.startswith(x)), key=len, default="")
    return token and text[: len(text) - len(rest)] + token
