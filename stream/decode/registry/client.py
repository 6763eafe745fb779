"""A read-only client for the Confluent Schema Registry."""

import re
import ssl
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, urlencode
from uuid import UUID

import msgspec

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.formats.entries import MAX_RECORD_BYTES, InvalidRecordError
from ripplewalk.stream.decode.registry import RegistryUnavailable
from ripplewalk.stream.decode.settings import RegistrySettings
from ripplewalk.stream.support.http_client import create_tls_context, send_request

_MAX_REDIRECTS = 10
_RETRY_DELAYS_SECONDS = (0.1, 0.3, 0.6, 1.0)  # delays between requests for a missing schema
# The duration for which retries are disabled after all fail, so invalid ids do not stall reading.
_RETRY_COOLDOWN_SECONDS = 60
_FORMATS = {"AVRO": "avro", "JSON": "json_schema", "PROTOBUF": "protobuf"}
_NOT_FOUND_CODES = (40401, 40402, 40403)  # the registry's error codes for a subject, version and id
_CONTEXT = re.compile(r":\.[^:]*:")  # the prefix of a subject outside the default context


class Schema(NamedTuple):
    text: str  # the schema definition; for Protobuf, a base64-encoded FileDescriptorProto
    references: dict[str, str]  # schema texts by name, with dependencies first


class _Reference(msgspec.Struct):
    name: str
    subject: str
    version: int


class _SchemaResponse(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None
    subject: str | None = None
    references: list[_Reference] | None = None


class _ErrorResponse(msgspec.Struct):
    error_code: int


class _EndpointNotFoundError(RegistryUnavailable):
    """A 404 response without a registry error code."""


class _SchemaNotFoundError(InvalidRecordError):
    """The registry reported that the id, subject or version does not exist."""


class RegistryClient:
    def __init__(self, settings: RegistrySettings) -> None:
        self._settings = settings
        self._url = str(settings.url).rstrip("/")
        self._tls = _load_tls_context(settings)
        self._retry_disabled_until = 0.0
        try:
            self._read_bearer_header()
        except RegistryUnavailable as error:
            raise UsageError(str(error)) from None

    def fetch_schema(self, schema_id: int | UUID, subject: str | None, topic_format: str) -> Schema:
        """Fetch a schema and its references. Ids repeat across contexts; `subject` selects one.

        Registry nodes replicate a new schema asynchronously, so a record can arrive before its
        schema reaches the queried node. A schema that is not found is therefore requested again.
        """
        if time.monotonic() >= self._retry_disabled_until:
            for delay in _RETRY_DELAYS_SECONDS:
                with suppress(_SchemaNotFoundError):
                    return self._fetch_schema_once(schema_id, subject, topic_format)
                time.sleep(delay)
            self._retry_disabled_until = time.monotonic() + _RETRY_COOLDOWN_SECONDS
        return self._fetch_schema_once(schema_id, subject, topic_format)

    def _fetch_schema_once(
        self, schema_id: int | UUID, subject: str | None, topic_format: str
    ) -> Schema:
        query = {"subject": subject} if subject and isinstance(schema_id, int) else {}
        path = f"/schemas/{'ids' if isinstance(schema_id, int) else 'guids'}/{schema_id}"
        try:
            response = self._request_schema(path, query, "the record's schema id")
        except _EndpointNotFoundError:
            if isinstance(schema_id, int):
                raise
            # An older registry has no GUID endpoint. If its id endpoint works, reject the record.
            with suppress(InvalidRecordError):
                self._request_schema("/schemas/ids/0", {}, "")
            raise InvalidRecordError(
                "the record has a schema GUID, but the registry supports none"
            ) from None
        schema_type = response.schema_type or "AVRO"
        if _FORMATS.get(schema_type) != topic_format:
            hint = (
                f": set the topic's format to {_FORMATS[schema_type]}"
                if schema_type in _FORMATS
                else ""
            )
            raise InvalidRecordError(
                f"the record's schema is {schema_type}, not {topic_format}{hint}"
            )
        format_query = {}
        if schema_type == "PROTOBUF":
            # Use a second request, because format=serialized may fail for non-Protobuf schemas.
            format_query = {"format": "serialized"}
            response = self._request_schema(path, query | format_query, "the record's schema id")
        references: dict[str, str] = {}
        self._collect_references(
            response, subject or "", format_query | {"deleted": "true"}, references, set()
        )
        return Schema(response.schema, references)

    def _collect_references(
        self,
        parent: _SchemaResponse,
        subject: str,
        query: dict[str, str],
        texts: dict[str, str],
        visited: set[str],
    ) -> None:
        """Add `parent`'s references to `texts`. A subject without a context inherits `parent`'s."""
        context = _CONTEXT.match(parent.subject or "") or _CONTEXT.match(subject)
        for reference in parent.references or []:
            if reference.name in visited:
                continue
            visited.add(reference.name)
            name = reference.subject
            if context and not _CONTEXT.match(name):
                name = context[0] + name
            path = f"/subjects/{quote(name, safe='')}/versions/{reference.version}"
            description = (
                f"version {reference.version} of {name}, which the record's schema references"
            )
            response = self._request_schema(path, query, description)
            self._collect_references(response, name, query, texts, visited)
            texts[reference.name] = response.schema

    def _request_schema(
        self, path: str, query: dict[str, str], description: str
    ) -> _SchemaResponse:
        settings = self._settings
        password = settings.password.get_secret_value() if settings.password else ""
        headers = {
            "Authorization": self._read_bearer_header(),
            "target-sr-cluster": settings.logical_cluster,
            "Confluent-Identity-Pool-Id": settings.identity_pool,
        }
        registry = f"the schema registry at {self._url}"
        try:
            status, _, body = send_request(
                f"{self._url}{path}?{urlencode(query)}".rstrip("?"),
                self._tls,
                accept="application/vnd.schemaregistry.v1+json, application/json",
                max_bytes=MAX_RECORD_BYTES,
                basic_auth=None if settings.user is None else (settings.user, password),
                auth_headers={name: value for name, value in headers.items() if value},
                max_redirects=_MAX_REDIRECTS,
            )
        except ConnectionError as error:
            raise RegistryUnavailable(f"{registry} cannot be reached: {error}") from None
        error_code = None
        with suppress(ValueError, RecursionError):
            if status < 300:
                return msgspec.json.decode(body, type=_SchemaResponse)
            error_code = msgspec.json.decode(body, type=_ErrorResponse).error_code
        # Require a registry error code, because a plain 404 may come from a proxy or a wrong URL.
        if status == 404 and error_code in _NOT_FOUND_CODES:
            raise _SchemaNotFoundError(f"the registry did not find {description}")
        error_message = f"returned status {status} for {path}"
        if status < 300:
            error_message = "returned a response that is not a schema: check input.registry.url"
        elif status in (401, 403):
            error_message += ": check the user and password, or the token, under input.registry"
        raise (_EndpointNotFoundError if status == 404 else RegistryUnavailable)(
            f"{registry} {error_message}"
        )

    def _read_bearer_header(self) -> str | None:
        """Return the bearer header. Tokens rotate, so a token file is read for each request."""
        settings = self._settings
        if settings.token_file:
            key = "token_file"
            try:
                token = Path(settings.token_file).read_text("latin-1")
            except OSError as error:
                raise RegistryUnavailable(f"input.registry.token_file: {error}") from None
        elif settings.token:
            key, token = "token", settings.token.get_secret_value()
        else:
            return None
        if not re.fullmatch(r"[!-~]+", token.strip()):
            raise RegistryUnavailable(
                f"input.registry.{key} must be printable ASCII without spaces"
            )
        return f"Bearer {token.strip()}"


def _load_tls_context(settings: RegistrySettings) -> ssl.SSLContext:
    try:
        context = create_tls_context(settings.ca_file)
    except OSError as error:
        raise UsageError(f"input.registry.ca_file: {error}") from None
    if settings.cert_file:
        # With a password of None, OpenSSL would prompt on the terminal.
        password = settings.key_password.get_secret_value() if settings.key_password else ""
        try:
            context.load_cert_chain(settings.cert_file, settings.key_file, password)
        except OSError as error:
            raise UsageError(
                f"cannot load a PEM certificate and key from input.registry.cert_file, key_file "
                f"and key_password: {error}"
            ) from None
    return context
