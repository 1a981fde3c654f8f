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


def figure(metric: str, value: float) -> str:
    """Four decimals. An error in the user's units may be of any size, and so need an exponent."""
    needs_exponent = metric in ("rmse", "mae") and value and not 0.001 <= value < 1e15
    return f"{value:.3e}" if needs_exponent else f"{value:.4f}"
