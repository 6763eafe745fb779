"""Compiles Protobuf source for tests, with the imports that Confluent's registry has built in."""

from confluent_kafka.schema_registry.confluent import meta_pb2
from confluent_kafka.schema_registry.confluent.type import decimal_pb2
from google.protobuf import descriptor_pb2, message_factory, timestamp_pb2, wrappers_pb2
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.type import date_pb2, money_pb2
from grpc_tools import protoc

BUILT_IN = descriptor_pb2, timestamp_pb2, wrappers_pb2, date_pb2, money_pb2, meta_pb2, decimal_pb2


def compile_protos(directory, **sources):
    """Compile `sources` (by file stem) to directory/all.desc. Return the classes by full name."""
    built_in = FileDescriptorSet()
    for module in BUILT_IN:
        built_in.file.add().ParseFromString(module.DESCRIPTOR.serialized_pb)
    (directory / "built-in.desc").write_bytes(built_in.SerializeToString())
    for stem, source in sources.items():
        (directory / f"{stem}.proto").write_text(f'syntax = "proto3";\n{source}')
    options = [f"--descriptor_set_in={directory}/built-in.desc", f"-o{directory}/all.desc"]
    files = [f"{stem}.proto" for stem in sources]
    assert protoc.main(["protoc", f"-I{directory}", "--include_imports", *options, *files]) == 0
    compiled = FileDescriptorSet.FromString((directory / "all.desc").read_bytes())
    return message_factory.GetMessages(compiled.file)
