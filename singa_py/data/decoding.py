"""Which character set a text file is in."""

import re
from typing import Literal

CodePage = Literal[
    "cp874", "cp932", "cp949", "cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256",
    "cp1257", "cp1258", "cp437", "cp850", "big5", "gb18030", "mac-roman",
]  # fmt: skip

_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Those that a few letters tell apart. Among all of them, Western text is often taken for another.
_CODE_PAGES = ["cp1252", "cp932", "gb18030"]


def character_set(head: bytes, code_page: str | None = None) -> str | None:
    """That of a file which starts with `head`: Unicode, or a code page. None if it is not text."""
    if re.fullmatch(rb"[\t\n\r -~]+", head):  # chardet's models would take 25 MB to say so
        return code_page or "utf-8"
    import chardet

    found = chardet.detect(
        head,
        max_bytes=len(head) + 1,
        include_encodings=_UNICODE + ([code_page] if code_page else _CODE_PAGES),
        no_match_encoding=code_page or "cp1252",
    )["encoding"]
    # Other letters may come after the head.
    return code_page or "utf-8" if found == "ascii" else found
