"""SASL OAUTHBEARER tokens from a file or an OAuth 2 server. Error messages omit secrets."""

import re
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from urllib.parse import quote_plus, urlsplit

import msgspec
from kafka.errors import KafkaConnectionError
from kafka.net.sasl.oauth import AbstractTokenProvider

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.support.http_client import create_tls_context, send_request

PREFIX = "sasl_oauth_"
_REQUIRED_SERVER_KEYS = ("token_url", "client_id", "client_secret")
_SERVER_KEYS = (*_REQUIRED_SERVER_KEYS, "scope", "audience", "cafile")
# The keys that ripplewalk adds to kafka.options, since kafka-python accepts only a provider object.
OPTIONS = tuple(PREFIX + key for key in ("token_file", "extensions", *_SERVER_KEYS))

_RETRY_SECONDS = 2
# The fraction of a token's lifetime after which it is renewed. kafka-python reauthenticates at 85%
# of a session, so a lower value ensures that reauthentication uses a new token.
_RENEWAL_FRACTION = 0.8
_MAX_RESPONSE_BYTES = 1 << 20


class TokenError(KafkaConnectionError):
    """No token is available. The connection attempt fails, and the client retries it."""


def get_token_provider(options: Mapping[str, str]) -> AbstractTokenProvider:
    """Return the token provider configured by `options`. Raise UsageError if they are invalid."""
    return _get_shared_provider(
        **{name.removeprefix(PREFIX): options[name] for name in sorted(options)}
    )


@lru_cache(maxsize=4)
def _get_shared_provider(extensions: str = "", **options: str) -> AbstractTokenProvider:
    """Return a provider shared by all clients in the process, so reconnections reuse a token."""
    if options.keys() == {"token_file"}:
        return _TokenFile(Path(options["token_file"]), extensions)
    if "token_file" not in options and options.keys() >= set(_REQUIRED_SERVER_KEYS):
        return _ClientCredentials(options, extensions)
    raise UsageError(
        f"kafka.options: OAUTHBEARER needs either {PREFIX}token_file alone, or all of "
        + ", ".join(PREFIX + key for key in _REQUIRED_SERVER_KEYS)
    )


class _Provider(AbstractTokenProvider):
    def __init__(self, extensions: str) -> None:
        pairs = [pair.strip() for pair in extensions.split(",") if pair.strip()]
        if not all(re.fullmatch(r"(?!auth=)[A-Za-z]+=[ -~]+", pair) for pair in pairs):
            raise UsageError(f"kafka.options.{PREFIX}extensions: expected name=value,name=value")
        self._extensions = dict(pair.split("=", 1) for pair in pairs)

    def extensions(self) -> dict[str, str]:
        return self._extensions


class _TokenFile(_Provider):
    """Reads the token, for each authentication, from a file that another program updates."""

    def __init__(self, path: Path, extensions: str) -> None:
        super().__init__(extensions)
        self._path = path
        try:
            self.token()
        except TokenError as error:
            raise UsageError(f"kafka.options.{PREFIX}token_file: {error.args[0]}") from None

    def token(self) -> str:
        try:
            text = self._path.read_text("utf-8-sig", "replace")
        except OSError as error:
            raise TokenError(f"cannot read {self._path}: {error.strerror}") from None
        return _validate_token(text.strip(), self._path)


class _TokenResponse(msgspec.Struct):
    access_token: str
    expires_in: float = 60  # token lifetime in seconds; RFC 6749 makes this field optional


class _ErrorResponse(msgspec.Struct):
    error: str
    error_description: str = ""


class _ClientCredentials(_Provider):
    """The client credentials grant of RFC 6749, section 4.4."""

    def __init__(self, options: Mapping[str, str], extensions: str) -> None:
        super().__init__(extensions)
        self._url, self._secret = options["token_url"], options["client_secret"]
        if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?([/?][!-~]*)?", self._url, re.A):
            raise UsageError(
                f"kafka.options.{PREFIX}token_url: expected https://HOST/PATH, with no password"
            )
        try:
            self._tls = create_tls_context(options.get("cafile"))
        except OSError:
            raise UsageError(
                f"kafka.options.{PREFIX}cafile: expected the path of a PEM certificate"
            ) from None
        self._basic_auth = quote_plus(options["client_id"]), quote_plus(self._secret)
        optional_fields = {key: options[key] for key in ("scope", "audience") if key in options}
        self._form = {"grant_type": "client_credentials", **optional_fields}
        self._lock = threading.Lock()
        self._token = self._error_message = ""
        self._renew_at = self._expires_at = 0.0

    def token(self) -> str:
        """Return a valid token. If renewal fails, return the previous token until it expires."""
        with self._lock:
            # Use wall-clock time, because a token also expires while the machine is suspended.
            if (now := time.time()) >= self._renew_at:
                try:
                    grant = self._request_token()
                    self._token = _validate_token(grant.access_token, self._server_description)
                    self._renew_at = now + _RENEWAL_FRACTION * grant.expires_in
                    self._expires_at = now + grant.expires_in
                    return self._token
                except TokenError as error:
                    self._error_message, self._renew_at = (
                        error.args[0],
                        time.time() + _RETRY_SECONDS,
                    )
            if time.time() >= self._expires_at:
                raise TokenError(self._error_message)
            return self._token

    @property
    def _server_description(self) -> str:
        return f"the token server {urlsplit(self._url).netloc}"

    def _request_token(self) -> _TokenResponse:
        try:
            status, reason, body = send_request(
                self._url,
                self._tls,
                accept="application/json",
                max_bytes=_MAX_RESPONSE_BYTES,
                basic_auth=self._basic_auth,
                form=self._form,
            )
        except ConnectionError as error:
            raise TokenError(f"cannot reach {self._server_description}: {error}") from None
        with suppress(ValueError, RecursionError):
            if status < 300:
                return msgspec.json.decode(body, type=_TokenResponse, strict=False)
            error_response = msgspec.json.decode(body, type=_ErrorResponse)
            reason = " ".join(f"{error_response.error} {error_response.error_description}".split())
        if status < 300:
            raise TokenError(f"{self._server_description} returned no access_token")
        raise TokenError(
            f"{self._server_description} returned {status}: {reason.replace(self._secret, '...')}"
        )


def _validate_token(token: str, source: object) -> str:
    """Reject control characters in `token`, which would terminate its SASL message field."""
    if not re.fullmatch(r"[!-~]+", token):
        raise TokenError(f"invalid token from {source}: expected printable ASCII without spaces")
    return token
