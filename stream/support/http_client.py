"""Outgoing HTTP requests, for the schema registry and the OAuth token server."""

import ssl
from collections.abc import Mapping
from typing import NamedTuple
from urllib.request import getproxies, proxy_bypass

_TIMEOUT_SECONDS = 5


class HttpResponse(NamedTuple):
    status: int
    reason: str
    body: bytes


def create_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Trust the CAs in `ca_file`, or the system's. Raise OSError if it cannot be loaded."""
    context = ssl.create_default_context(cafile=ca_file)
    # Python sets this flag, which rejects a CA created by a plain `openssl req -x509`.
    # The certificate chain and the host name are still verified.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


def get_proxy_url(scheme: str, netloc: str) -> str | None:
    """Return the proxy that the environment sets for `scheme` and `netloc`, if any.

    This replaces the `trust_env` of httpx, which fails on a SOCKS URL in ALL_PROXY and on some
    NO_PROXY entries, even for a host that needs no proxy.
    """
    proxy = None if proxy_bypass(netloc) else getproxies().get(scheme)
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def send_request(
    url: str,
    tls_context: ssl.SSLContext,
    *,
    accept: str,
    max_bytes: int,
    basic_auth: tuple[str, str] | None = None,
    auth_headers: Mapping[str, str] | None = None,
    form: Mapping[str, str] | None = None,
    max_redirects: int = 0,
) -> HttpResponse:
    """Send a GET, or a POST of `form`, and read at most `max_bytes` of the response body.

    A redirect is followed with a GET that has no credentials. Raise ConnectionError, with the
    cause as its message, if no complete response arrives.
    """
    import httpx  # imported lazily, because most commands send no requests

    # Compression is disabled so that `max_bytes` also limits the decoded body.
    headers = {"Accept": accept, "Accept-Encoding": "identity", **(auth_headers or {})}
    try:
        target = httpx.URL(url)
        with (
            httpx.Client(
                verify=tls_context,
                timeout=_TIMEOUT_SECONDS,
                trust_env=False,
                proxy=get_proxy_url(target.scheme, target.netloc.decode()),
            ) as client,
            client.stream(
                "POST" if form else "GET", target, headers=headers, data=form, auth=basic_auth
            ) as response,
        ):
            if not (response.next_request and max_redirects):
                body = next(response.iter_raw(max_bytes), b"")
                return HttpResponse(response.status_code, response.reason_phrase, body)
    except (httpx.HTTPError, httpx.InvalidURL, ImportError, OSError, ValueError) as error:
        raise ConnectionError(str(error) or type(error).__name__) from None
    return send_request(
        str(response.next_request.url),
        tls_context,
        accept=accept,
        max_bytes=max_bytes,
        max_redirects=max_redirects - 1,
    )
