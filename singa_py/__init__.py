"""Data-parallel training on CPUs that gives the same bits on any layout."""

__all__: list[str] = []
