"""Turning a file's bytes into text, and reading lines of a bounded length."""

import io
from typing import Any, Literal, TextIO

CodePage = Literal[
    "cp874", "cp932", "cp949", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256",
    "cp1257", "cp1258", "cp437", "cp850", "big5", "gb18030", "mac-roman",
]  # fmt: skip

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# A few letters tell these apart. With more candidates, Western text is often misdetected.
_CODE_PAGES = ["cp1252", "cp932", "gb18030"]
_HEAD_BYTES = 1 << 20
LONGEST_LINE = 1 << 25  # characters


class NotTextError(UnicodeError):
    """The content is binary."""


class LongLineError(Exception):
    """A line has more characters than the limit, which is the argument."""


def open_text(
    stream: Any, code_page: str | None = None, encoding: str | None = None, errors: str = "strict"
) -> io.TextIOWrapper:
    """Wrap a seekable binary stream as text, or raise NotTextError.

    Unless `encoding` states it, the character set is detected from the first MiB. It is Unicode,
    or else `code_page`, or else one of the common code pages.
    """
    if encoding is None:
        import chardet

        found = chardet.detect(
            stream.read(_HEAD_BYTES),
            max_bytes=_HEAD_BYTES,
            include_encodings=_UNICODE + ([code_page] if code_page else _CODE_PAGES),
            no_match_encoding=code_page or "cp1252",
        )
        stream.seek(0)
        if found["mime_type"] == "application/octet-stream":
            raise NotTextError
        encoding = found["encoding"]
    # Other letters may follow a MiB of ASCII. None means only that the file begins like some
    # binary format, as a column named ARROW1 does.
    if encoding in ("ascii", None):
        encoding = code_page or "utf-8"
    return io.TextIOWrapper(stream, encoding, errors)


def read_lines(text: TextIO, size: int) -> list[str]:
    """The next `size` characters and the rest of their last line, or raise LongLineError.

    With a `size` of 0 that is one line, or none at the end.
    """
    start, rest = text.read(size), text.readline(LONGEST_LINE + 1)
    if len(start) - start.rfind("\n") - 1 + len(rest) - rest.endswith("\n") > LONGEST_LINE:
        raise LongLineError(LONGEST_LINE)
    *lines, last = (start + rest).split("\n")
    return [line + "\n" for line in lines] + ([last] if last else [])
