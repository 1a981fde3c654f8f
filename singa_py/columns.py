"""Tables as plain text."""


def aligned(rows: list[list[str]], numeric: set[int]) -> list[str]:
    """Pad the cells into lines of text. The columns in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if i in numeric else cell.ljust(width)
            for i, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]
