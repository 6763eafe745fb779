"""The settings of the HTTP server and of the nearest-neighbour index."""

from typing import Annotated

from pydantic import AfterValidator, Field, SecretStr

from ripplewalk.engine.settings import Section


def _strip_token(token: SecretStr) -> SecretStr:
    """Strip whitespace: a token read from a file ends in a newline, which no header can match."""
    if not (text := token.get_secret_value().strip()):
        raise ValueError("the token is empty")
    return SecretStr(text)


class HttpSettings(Section):
    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Beyond loopback, only metrics and health work without a token."""
    port: int = Field(9464, ge=0, le=65535)
    """The port for queries, the page, metrics and health. 0 selects a free port."""
    token: Annotated[SecretStr, AfterValidator(_strip_token)] | None = None
    """If set, queries need the header Authorization: Bearer TOKEN, on loopback too."""
    exact_below: int = Field(20_000, ge=0)
    """Graphs with fewer vertices are searched exactly, and larger ones through an index."""
    index_share: float = Field(0.04, gt=0, le=1)
    """The fraction of one core that updates the indexes as vectors change."""
