"""Every kind of encoding that a run may store."""

from singa_py.data.encoding import ArrayEncoding, PythonEncoding, TextEncoding

AnyEncoding = ArrayEncoding | PythonEncoding | TextEncoding
