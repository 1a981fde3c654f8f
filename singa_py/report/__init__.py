"""Runs described for people: a page of HTML, TensorBoard events, and the table of layers."""

__all__: list[str] = []
