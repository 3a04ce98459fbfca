"""The messages of collector.proto, built from its descriptor by whichever protobuf is installed."""

from pathlib import Path

from google.protobuf import descriptor_pb2, descriptor_pool
from google.protobuf.internal import builder

import healthpill

# An editable install has two folders.
_FILES = (Path(each, "collector.descriptor") for each in healthpill.__path__)
_SET = descriptor_pb2.FileDescriptorSet.FromString(next(filter(Path.exists, _FILES)).read_bytes())

DESCRIPTOR = descriptor_pool.Default().AddSerializedFile(_SET.file[0].SerializeToString())
builder.BuildMessageAndEnumDescriptors(DESCRIPTOR, globals())
builder.BuildTopDescriptorsAndMessages(DESCRIPTOR, __name__, globals())
