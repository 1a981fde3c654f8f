"""From text to a Block, or to one message with the line and column of what is wrong."""

import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from google.protobuf import text_format

from singa_py.errors import JobError
from singa_py.jobconf.block import Block, Document
from singa_py.jobconf.outline import Entry
from singa_py.jobconf.refusals import first_refusal
from singa_py.jobconf.schema import job_class

_SYNTAX = 'Write fields as key: value, blocks as key { ... }, and strings in "quotes".'


def parse(document: Document, text: str) -> Block:
    if refusal := first_refusal(document.entries):
        raise JobError(f"{document.place(refusal[0].key)}: {refusal[1]}")
    message = job_class()()
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        raise JobError(_explain(document, error, message.DESCRIPTOR)) from None
    job = Block(document, message)
    job.check_required()
    return job


def _explain(document: Document, error: Any, root: Any) -> str:
    at = error.GetLine() or 1, error.GetColumn() or 1
    # The library's message starts with the position, and sometimes with the whole line.
    reason = re.sub(r"^[\d:]+ : ('.*': )?", "", str(error))[:200].rstrip(".")
    earlier = [entry for entry in document.entries if (entry.line, entry.column) <= at]
    if earlier and (problem := _name_problem(earlier[-1], root, reason)):
        return f"{document.place(earlier[-1].key)}: {problem}"
    return f"{document.file}:{at[0]}:{at[1]}: syntax error: {reason}. {_SYNTAX}"


def _name_problem(entry: Entry, message: Any, reason: str) -> str | None:
    """What to say if the fault is the entry's name or enum value, and not the syntax."""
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


def _hint(word: str, known: Iterable[str]) -> str:
    by_lower_case = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[near[0]]}?" if near else ""
