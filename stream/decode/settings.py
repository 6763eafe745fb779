"""Settings that map records and files to edges. Field docstrings generate the reference."""

import codecs
import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, SecretStr, model_validator

from ripplewalk.engine.events import MAX_WEIGHT
from ripplewalk.engine.settings import Section

ROLES = ("src", "dst", "weight", "time", "op")
SCHEMA_FORMATS = ("avro", "json_schema", "protobuf")


def normalize_op_value(value: Any) -> str:
    """Normalize an op value for comparison, so that "D" equals "d" and True equals "true"."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip().lower()


def _normalize_op_values(values: Any) -> list[str]:
    return [
        normalize_op_value(value) for value in (values if isinstance(values, list) else [values])
    ]


def _parse_separator(value: Any) -> str:
    separator = {"tab": "\t", "space": " ", "comma": ","}.get(str(value), str(value))
    if separator not in (*"\t ,;|:^~\x01", "::"):
        raise ValueError("expected tab, space, comma, or one of ; | : :: ^ ~")
    return separator


def _normalize_encoding(value: str) -> str:
    try:
        "".encode(value)  # also rejects codecs that are not text encodings, such as base64
    except LookupError, UnicodeError:
        raise ValueError("expected a text encoding, such as utf-8, cp1252 or utf-16") from None
    return codecs.lookup(value).name.removesuffix("-sig")


def _validate_field_type(value: str) -> str:
    if not re.fullmatch(r"text|date|decimal\(-?[0-9]{1,2}\)", value):
        raise ValueError("expected text, date, or decimal(SCALE) such as decimal(2)")
    return value


def _validate_relation_name(value: str) -> str:
    if not re.fullmatch(r"\w[\w .:/-]{0,63}", value):
        raise ValueError("expected a name such as bought: 1 to 64 letters, digits or _ . : / -")
    return value


RelationName = Annotated[str, AfterValidator(_validate_relation_name)]
Separator = Annotated[str, BeforeValidator(_parse_separator)]
OpValues = Annotated[list[str], BeforeValidator(_normalize_op_values)]
FieldName = Annotated[str, Field(min_length=1)]
HeaderValue = Annotated[str, Field(pattern=r"^[!-~]+$")]
FieldType = Annotated[str, AfterValidator(_validate_field_type)]


class EdgeRule(Section):
    """The record fields that define one edge. A dotted name is a path into nested objects."""

    src: FieldName = "src"
    """The field or column that holds the source id, such as user.id."""
    dst: FieldName = "dst"
    """The field or column that holds the target id."""
    weight: FieldName | None = "weight"
    """The field or column that holds the weight. With null, every weight is 1."""
    time: FieldName | None = "time"
    """The field or column that holds the event time. With null, none is read."""
    op: FieldName | None = "op"
    """The field or column that holds the operation. With null, every record is an add."""
    src_prefix: str = ""
    """A prefix for every source id, so that user 1 and item 1 are distinct vertices."""
    dst_prefix: str = ""
    """A prefix for every target id."""
    relation: RelationName | None = None
    """A relation name, such as bought. A pair's relations are stored and removed separately."""
    weight_scale: float = Field(1.0, gt=0, le=MAX_WEIGHT)
    """A multiplier for the weights. Training uses the sum of a pair's scaled weights."""
    time_unit: Literal["s", "ms", "us", "ns"] | None = None
    """The unit of numeric times: s, ms, us or ns. By default, inferred from the magnitude."""
    nonpositive_weights: Literal["reject", "skip", "remove"] = "reject"
    """The action for a weight of zero or less: reject the edge, skip it, or remove it."""
    add: OpValues = Field(default=["add"])
    """The op values that add the edge. A record with no op has the value add."""
    remove: OpValues = Field(default=["remove"])
    """The op values that remove the edge."""
    erase: OpValues = Field(default=["erase"])
    """The op values that erase the vertex src."""
    skip: OpValues = Field(default=[])
    """The op values that are skipped without an error."""
    optional: bool = False
    """Whether a record that lacks either id is skipped instead of rejected."""

    @model_validator(mode="after")
    def _check_op_values_are_disjoint(self) -> Self:
        op_values = [*set(self.add), *set(self.remove), *set(self.erase), *set(self.skip)]
        for op_value in op_values:
            if op_values.count(op_value) > 1:
                raise ValueError(f"{op_value!r} is in more than one of add, remove, erase and skip")
        return self


class RecordMapping(EdgeRule):
    """The format of a topic or file, and the rules that map each record to edges."""

    format: Literal["json", "text", "avro", "json_schema", "protobuf"] = "json"
    """A topic's format. A file's format is detected from its content."""
    separator: Separator | None = None
    """The column separator: tab, space, comma, one character or ::. By default, detected."""
    tombstones: Literal["reject", "skip"] = "reject"
    """The action for a record with a null value, which Debezium sends after a delete."""
    field_types: dict[str, FieldType] = Field(default={})
    """Types of fields that have no schema: decimal(SCALE) in base64, date in days, or text."""
    subject: str | None = None
    """The topic's registry subject, which selects the context. By default, TOPIC-value."""
    descriptor_file: str | None = None
    """For Protobuf with no registry: a file made by protoc --descriptor_set_out."""
    message: str | None = None
    """The full name of the topic's message in descriptor_file, such as shop.Payment."""
    edges: list[EdgeRule] = Field(default=[])
    """Several edges for each record. An entry takes the keys above, and inherits the rest."""

    @model_validator(mode="before")
    @classmethod
    def _inherit_rule_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("edges"), list):
            return data
        shared = {key: data[key] for key in EdgeRule.model_fields if key in data}
        no_ops: dict[str, list[str]] = {"add": [], "remove": [], "erase": []}

        def apply_defaults(edge: Any) -> Any:
            if not isinstance(edge, dict):
                return edge
            # An entry that lists any op values does not inherit add, remove or erase.
            return shared | (no_ops if no_ops.keys() & edge.keys() else {}) | edge

        return data | {"edges": [apply_defaults(edge) for edge in data["edges"]]}

    @model_validator(mode="after")
    def _check_fields_are_leaves(self) -> Self:
        for name in (fields := self.get_fields()):
            for other in fields:
                if other.startswith(f"{name}."):
                    raise ValueError(f"{name!r} cannot be a value and also the parent of {other!r}")
        return self

    @model_validator(mode="after")
    def _check_key_combinations(self) -> Self:
        if bool(self.descriptor_file) != bool(self.message):
            raise ValueError("descriptor_file and message must be set together")
        if self.descriptor_file and self.format != "protobuf":
            raise ValueError("descriptor_file needs the format protobuf")
        if unmapped := sorted(self.field_types.keys() - self.get_fields()):
            raise ValueError(f"field_types names {unmapped[0]!r}, which the mapping does not read")
        return self

    def get_rules(self) -> list[EdgeRule]:
        return self.edges or [self]

    def get_fields(self) -> list[str]:
        """Return the distinct field names that the rules read."""
        names = (getattr(rule, role) for rule in self.get_rules() for role in ROLES)
        return [name for name in dict.fromkeys(names) if name]


class RegistrySettings(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^\s@?#]+$")] | None = None
    """The Confluent Schema Registry, such as http://localhost:8081."""
    user: str | None = None
    """The user name or API key, for basic authentication."""
    password: SecretStr | None = None
    """The password or API secret."""
    token: SecretStr | None = None
    """A bearer token, instead of a user and password."""
    token_file: str | None = None
    """A file that holds a bearer token. It is read again for each request."""
    logical_cluster: HeaderValue | None = None
    """For Confluent Cloud's OAuth: the registry's cluster id, such as lsrc-abc123."""
    identity_pool: HeaderValue | None = None
    """For Confluent Cloud's OAuth: the identity pool's id, such as pool-abcd."""
    ca_file: str | None = None
    """The certificates that an https registry is checked against. By default, the system's."""
    cert_file: str | None = None
    """A client certificate in PEM, for a registry that requires mutual TLS."""
    key_file: str | None = None
    """The private key of cert_file, unless that file holds it."""
    key_password: SecretStr | None = None
    """The password of an encrypted private key."""

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if (self.user is not None) + bool(self.token) + bool(self.token_file) > 1:
            raise ValueError("set only one of user, token and token_file")
        if (self.logical_cluster or self.identity_pool) and not (self.token or self.token_file):
            raise ValueError("logical_cluster and identity_pool need token or token_file")
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        return self


class InputSettings(RecordMapping):
    """The mapping for files, and for every topic that is not listed in `topics`."""

    topics: dict[str, RecordMapping] = Field(default={})
    """A format and mapping for each topic named. It inherits nothing from the keys above."""
    registry: RegistrySettings = RegistrySettings()
    encoding: Annotated[str, AfterValidator(_normalize_encoding)] = "utf-8"
    """The encoding of text files, such as cp1252 or utf-16. Kafka records are always UTF-8."""
    header: int | None = Field(None, ge=0, le=1000)
    """The line number of a file's header, or 0 if it has none. By default, detected."""
    comments: bool | None = None
    """Whether a file's lines that start with # or % are comments. By default, detected."""
    adjacency: bool | None = None
    """Whether a file's lines are a vertex and its neighbours. By default, if named *.adjlist."""
    unused: list[FieldName] = Field(default=[])
    """Columns to ignore although they seem to reverse rows, such as a delete flag or a rating."""
    repeated_lines: Literal["skip", "apply"] | None = None
    """Whether to skip or apply a file's first lines if they repeat all of an earlier file. By
    default they are skipped, and the file is refused if a removal makes that ambiguous."""

    @model_validator(mode="after")
    def _check_schema_source(self) -> Self:
        mappings: list[RecordMapping] = [self, *self.topics.values()]
        for mapping in mappings:
            if mapping.format in SCHEMA_FORMATS and not (
                self.registry.url or mapping.descriptor_file
            ):
                alternative = (
                    ", or descriptor_file and message" if mapping.format == "protobuf" else ""
                )
                raise ValueError(
                    f"the format {mapping.format} needs input.registry.url{alternative}"
                )
        return self

    def get_prefixes(self) -> set[str]:
        """Return the id prefixes of all mappings."""
        rules = self._get_all_rules()
        return {prefix for rule in rules for prefix in (rule.src_prefix, rule.dst_prefix)}

    def get_relations(self) -> list[str]:
        """Return the relation names that the mappings declare."""
        return [rule.relation for rule in self._get_all_rules() if rule.relation]

    def _get_all_rules(self) -> list[EdgeRule]:
        return [rule for mapping in (self, *self.topics.values()) for rule in mapping.get_rules()]

    def get_topic_mapping(self, topic: str | None) -> RecordMapping:
        return self.topics.get(topic or "", self)
