"""Runs the application on its own socket and thread."""

import asyncio
import ipaddress
import logging
import socket
import threading
from contextlib import AbstractContextManager

import uvicorn

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.stream.web.app import build_app
from ripplewalk.stream.web.backend import Backend
from ripplewalk.stream.web.connections import Acceptor, Connection
from ripplewalk.stream.web.guard import RequestGuard
from ripplewalk.stream.web.routes import QueryServiceProvider
from ripplewalk.stream.web.settings import HttpSettings

log = logging.getLogger(__name__)

_BACKLOG = 2048  # the accept queue's length; queued connections use no file descriptor


class _Server(uvicorn.Server):
    def __init__(
        self, config: uvicorn.Config, listener: socket.socket, provider: QueryServiceProvider
    ) -> None:
        super().__init__(config)
        self._listener, self._provider = listener, provider

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets=[])  # Acceptor replaces uvicorn's listeners
        acceptor = Acceptor(
            self._listener,
            lambda: Connection(self.config, self.server_state, {}),
            self.server_state.connections,
        )
        self._accept_task = asyncio.create_task(acceptor.run())

    async def on_tick(self, counter: int) -> bool:
        self._provider.release_outdated_service()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accept_task.cancel()
        await super().shutdown()


class WebServer(AbstractContextManager):
    """An HTTP server that listens from construction until `close` is called."""

    def __init__(self, settings: HttpSettings, backend: Backend) -> None:
        self._socket = _create_listener(settings.host, settings.port)
        host, self.port = self._socket.getsockname()[:2]
        address = ipaddress.ip_address(host)
        url_host = "localhost" if address.is_unspecified else f"[{host}]" if ":" in host else host
        self.url = f"http://{url_host}:{self.port}"

        token = settings.token.get_secret_value() if settings.token else None
        if not address.is_loopback and not token:
            log.warning("http.token is not set, so %s serves only metrics and health", host)
        self._provider = QueryServiceProvider(backend, settings)
        config = uvicorn.Config(
            RequestGuard(build_app(backend, self._provider), token, address.is_loopback),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=2,
            h11_max_incomplete_event_size=1 << 17,
        )
        self._server = _Server(config, self._socket, self._provider)
        self._thread = threading.Thread(target=self._server.run, name="http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()
        self._socket.close()
        self._provider.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # TypeError: the name cannot be encoded
        raise RipplewalkError(
            f"cannot listen on {host} port {port}: {error}. Choose another http.host or http.port."
        ) from error
    # Connections inherit TCP_NODELAY. Without it, the second packet waits 40 ms for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
