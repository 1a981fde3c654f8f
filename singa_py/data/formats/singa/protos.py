"""The binary protobuf messages of Apache SINGA's stores and checkpoints."""

import functools
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

# Packed floats are declared as bytes, which is the same on the wire and makes no Python floats.
_SCHEMA = """
name: "stores.proto"
message_type {
  name: "RecordProto"
  field { number: 1 name: "shape" label: LABEL_REPEATED type: TYPE_INT32 }
  field { number: 2 name: "label" label: LABEL_OPTIONAL type: TYPE_INT32 }
  field { number: 3 name: "pixel" label: LABEL_OPTIONAL type: TYPE_BYTES }
  field { number: 4 name: "data" label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "BlobProto"
  field { number: 1 name: "shape" label: LABEL_REPEATED type: TYPE_INT32 }
  field { number: 2 name: "data" label: LABEL_REPEATED type: TYPE_BYTES }
}
message_type {
  name: "BlobProtos"
  field { number: 3 name: "version" label: LABEL_REPEATED type: TYPE_INT32 }
  field { number: 4 name: "name" label: LABEL_REPEATED type: TYPE_BYTES }
  field { number: 5 name: "blob" label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "BlobProto" }
}
"""


@functools.cache
def message(name: str) -> Any:
    """The class of a message."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))
