"""Compiled arithmetic. Each function checks its arrays and appends calls to a `Program`.

Every output element has one fixed order of operations, whatever the vector width, tile, thread
or number of rows in the call.
"""

NUMERICS = 1
"""Stored with every run. Any change that alters a bit of a result raises it."""
