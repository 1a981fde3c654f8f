"""Every kind of encoding that a run may store."""

from singa_py.data.encoding import ArrayEncoding, PythonEncoding, TextEncoding
from singa_py.data.formats.images.cifar import CifarEncoding
from singa_py.data.formats.images.images import ImageEncoding
from singa_py.data.formats.libsvm import LibsvmEncoding
from singa_py.data.formats.npz import NpzEncoding
from singa_py.data.formats.singa.stores import KvFileEncoding, TextFileEncoding
from singa_py.data.formats.tables.encoding import TableEncoding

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
