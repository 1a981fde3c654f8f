"""Tables as examples. `load` runs three passes, a chunk at a time: `parse`, `fit` and `store`.

Every run imports `fields` and `load`. The other modules need Arrow, and are imported on first use.
"""
