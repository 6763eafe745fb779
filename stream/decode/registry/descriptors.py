"""Protobuf message types, from a registry's schema or from a descriptor file."""

import base64
import re
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from google.protobuf.descriptor import Descriptor, FileDescriptor
from google.protobuf.descriptor_pb2 import (
    FieldDescriptorProto,
    FileDescriptorProto,
    FileDescriptorSet,
)
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.formats.entries import InvalidRecordError
from ripplewalk.stream.decode.registry import RegistryUnavailable
from ripplewalk.stream.decode.registry.client import Schema

_GOOGLE_FILE = re.compile(r"google/(protobuf|type)/(\w+)\.proto")
_ROOT = "(schema)"  # placeholder file name; the registry stores none for the root schema


def load_registry_descriptor(schema: Schema) -> FileDescriptor:
    files = {}
    for name, text in (schema.references | {_ROOT: schema.text}).items():
        try:
            files[name] = FileDescriptorProto.FromString(base64.b64decode(text, validate=True))
        except ValueError, DecodeError:
            raise RegistryUnavailable(
                "the schema registry does not return Protobuf schemas as descriptors "
                "(format=serialized): set the topic's descriptor_file and message"
            ) from None
        files[name].name = name
    try:
        return _add_file(_ROOT, files, DescriptorPool(), set())
    except (TypeError, KeyError, RecursionError) as error:
        raise InvalidRecordError(f"the Protobuf schema is not valid: {error.args[0]}") from None


def load_file_descriptor(path: str, message: str) -> Descriptor:
    pool, added = DescriptorPool(), set[str]()
    try:
        file_set = FileDescriptorSet.FromString(Path(path).read_bytes())
        files = {file.name: file for file in file_set.file}
        built = [_add_file(name, files, pool, added) for name in files]
    except OSError as error:
        raise UsageError(f"descriptor_file: {error}") from None
    except (DecodeError, TypeError, KeyError) as error:
        raise UsageError(
            f"descriptor_file {path} is invalid: {error.args[0]}. Generate it with "
            "protoc --include_imports --descriptor_set_out=FILE"
        ) from None
    try:
        return pool.FindMessageTypeByName(message)
    except KeyError:
        names = [
            descriptor.full_name
            for file in built
            for descriptor in file.message_types_by_name.values()
        ]
        raise UsageError(
            f"descriptor_file {path} has no message {message}. "
            f"The last messages it defines are: {', '.join(names[-10:]) or 'none'}"
        ) from None


def get_message_type(file: FileDescriptor, indexes: Sequence[int]) -> Descriptor:
    """Return the message type at a frame's `indexes`. If `file` has no messages and one
    `import public`, the indexes refer to the imported file."""
    proto = FileDescriptorProto.FromString(file.serialized_pb)
    level = proto.message_type
    if not level and len(proto.public_dependency) == 1:
        imported_name = proto.dependency[proto.public_dependency[0]]
        return get_message_type(file.pool.FindFileByName(imported_name), indexes)
    names = [file.package] if file.package else []
    for index in indexes:
        if index >= len(level):
            raise InvalidRecordError(
                f"the Protobuf schema has no message at the indexes {list(indexes)}"
            )
        names.append(level[index].name)
        level = level[index].nested_type
    return file.pool.FindMessageTypeByName(".".join(names))


def _add_file(
    name: str, files: dict[str, FileDescriptorProto], pool: DescriptorPool, added: set[str]
) -> FileDescriptor:
    """Add a file to the pool, after the files that it imports."""
    if name not in added:
        added.add(name)
        file = files[name] if name in files else _load_well_known_file(name)
        for imported in file.dependency:
            _add_file(imported, files, pool, added)
        pool.Add(file)
    return pool.FindFileByName(name)


def _load_well_known_file(name: str) -> FileDescriptorProto:
    """Return a well-known file, which a schema may import without a registry reference."""
    file = FileDescriptorProto(name=name, package="confluent.type", syntax="proto3")
    if name == "confluent/type/decimal.proto":
        fields = file.message_type.add(name="Decimal").field
        fields.add(name="value", number=1, type=FieldDescriptorProto.TYPE_BYTES)
        fields.add(name="scale", number=3, type=FieldDescriptorProto.TYPE_INT32)
    elif name == "confluent/type/variant.proto":
        file.message_type.add(name="Variant")
    elif name.startswith("confluent/types/"):  # this prefix is an alias of confluent/type/
        file.dependency.append(name.replace("/types/", "/type/"))
        file.public_dependency.append(0)
    elif name != "confluent/meta.proto":  # meta.proto declares only options, which are unused
        try:
            if not (google := _GOOGLE_FILE.fullmatch(name)):
                raise ImportError(name)
            module = import_module(f"google.{google[1]}.{google[2]}_pb2")
        except ImportError:
            raise KeyError(f"a file imports {name}, which is missing") from None
        file.ParseFromString(module.DESCRIPTOR.serialized_pb)
    return file
