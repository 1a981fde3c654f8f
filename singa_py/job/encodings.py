"""Every kind of encoding that a run may store."""

from singa_py.data.cifar import CifarEncoding
from singa_py.data.encoding import ArrayEncoding, PythonEncoding, TextEncoding
from singa_py.data.images import ImageEncoding
from singa_py.data.libsvm import LibsvmEncoding
from singa_py.data.npz import NpzEncoding
from singa_py.data.stores import KvFileEncoding, TextFileEncoding
from singa_py.data.tables.encoding import TableEncoding

AnyEncoding = (
    ArrayEncoding
    | PythonEncoding
    | TextEncoding
    | ImageEncoding
    | CifarEncoding
    | LibsvmEncoding
    | NpzEncoding
    | TableEncoding
    | KvFileEncoding
    | TextFileEncoding
)
