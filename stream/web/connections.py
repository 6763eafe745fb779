"""Accepts HTTP connections, and keeps their count well below the file descriptor limit.

The store and the Kafka clients share that limit, and fail when it is reached. Rejecting new clients
would let idle ones block metrics and health checks, so the longest idle connection is closed.
"""

import asyncio
import logging
import resource
import socket
import time
from collections.abc import Callable

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 1024
_GRACE_SECONDS = 0.25  # minimum time for a client to send its request or read its response
_RETRY_SECONDS = 0.02
_WARNING_INTERVAL_SECONDS = 600  # minimum interval between warnings


def get_connection_limit() -> int:
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    unlimited = descriptor_limit == resource.RLIM_INFINITY
    return MAX_CONNECTIONS if unlimited else min(descriptor_limit // 4, MAX_CONNECTIONS)


class Connection(H11Protocol):
    """A uvicorn connection that records the time of its last activity."""

    active_at = 0.0

    @property
    def is_response_pending(self) -> bool:
        """Whether a complete request has been received and the response has not started."""
        return (
            self.conn.our_state is h11.SEND_RESPONSE
            and self.conn.their_state is not h11.SEND_BODY
            and not self.transport.get_write_buffer_size()
        )

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self.active_at = time.monotonic()
        super().connection_made(transport)

    def on_response_complete(self) -> None:
        self.active_at = time.monotonic()
        super().on_response_complete()


class Acceptor:
    """Replaces asyncio's accept loop, which accepts without limit and logs every failure."""

    def __init__(
        self, listener: socket.socket, create_connection: Callable[[], Connection], connections: set
    ) -> None:
        """`connections` is uvicorn's set of open connections."""
        self._listener, self._create_connection, self._connections = (
            listener,
            create_connection,
            connections,
        )
        self._limit = get_connection_limit()
        self._next_warning = 0.0

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        while True:
            try:
                client, _ = await loop.sock_accept(self._listener)
                await loop.connect_accepted_socket(self._create_connection, client)
            except OSError as error:
                self._log_warning(f"cannot accept an HTTP connection: {error}")
                await asyncio.sleep(_RETRY_SECONDS)
            while len(self._connections) > self._limit:
                await asyncio.sleep(0 if self._close_longest_idle_connection() else _RETRY_SECONDS)

    def _close_longest_idle_connection(self) -> bool:
        idle = (
            connection for connection in self._connections if not connection.is_response_pending
        )
        longest_idle = min(idle, key=lambda connection: connection.active_at, default=None)
        if longest_idle is None or longest_idle.active_at > time.monotonic() - _GRACE_SECONDS:
            return False
        self._log_warning(
            f"over {self._limit:,} HTTP connections are open: closing the longest idle"
        )
        longest_idle.transport.abort()
        return True

    def _log_warning(self, message: str) -> None:
        if time.monotonic() >= self._next_warning:
            self._next_warning = time.monotonic() + _WARNING_INTERVAL_SECONDS
            log.warning("%s", message)
