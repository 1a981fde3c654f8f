"""On the path, this makes Python one that was built for an old C library, and shares no memory."""

import os

vars(os).pop("memfd_create", None)
