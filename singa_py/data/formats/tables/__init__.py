"""Tables as examples: files give cells, which are parsed, fitted and stored, a chunk at a time.

`fields` and `encoding` are plain data. The other modules import Arrow, and are imported on use.
"""
