"""The interface between the coordinator and its shards. stream/cluster/ implements it on Ray."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.settings import EngineSettings


class Request[Result]:
    """A call to a shard: an unbound method of one of its services, and the arguments after `self`.
    mypy checks the arguments against the method's signature, and infers the result type."""

    def __init__[*Args](self, method: Callable[[Any, *Args], Result], *args: *Args) -> None:
        self.method: Callable[..., Result] = method
        self.args: tuple[Any, ...] = args


class Handle[Result](Protocol):
    """A future for the result of a `Request`. Only the transport that created it can resolve it."""


class ShardUnavailableError(RipplewalkError):
    """A shard is unreachable, or has restarted and lost its state. The message names the shard."""


class Transport(ABC):
    """Executes requests on shards. Array arguments and results may arrive read-only."""

    @abstractmethod
    def submit_request[Result](self, shard: int, request: Request[Result]) -> Handle[Result]:
        """Start a request. A shard executes these one at a time, in submission order."""

    @abstractmethod
    def submit_scatter[Item](self, shard: int, request: Request[list[Item]]) -> Sequence[Item]:
        """Like `submit_request`, for a result with one item per shard. The items are futures, valid
        only as arguments of a later request: the value then goes from shard to shard."""

    @abstractmethod
    def submit_read[Result](self, shard: int, request: Request[Result]) -> Handle[Result]:
        """Start a read-only request, which bypasses the shard's queue. Thread-safe."""

    @abstractmethod
    def gather_results[Result](self, handles: Sequence[Handle[Result]]) -> list[Result]:
        """Wait for the results. Raise the error of a failed request, or `ShardUnavailableError`."""

    def get_shard_errors(self) -> dict[int, str]:
        """Return an error message for each shard known to be unavailable. Thread-safe."""
        return {}

    def is_reload_required(self) -> bool:
        """Return, without blocking, whether a shard has restarted since `reconnect_shards`."""
        return False

    def reconnect_shards(self) -> None:  # noqa: B027
        """Wait until every shard responds. Requests that were started earlier are invalidated."""

    def mark_shards_loaded(self) -> None:  # noqa: B027
        """Record that all shards are loaded. Reads fail from `reconnect_shards` until then."""

    @abstractmethod
    def close(self) -> None: ...


class InProcessTransport(Transport):
    """Shards in the coordinator's own process, for tests and benchmarks."""

    def __init__(self, shard_count: int, create_shard: Callable[[], Any]) -> None:
        self.shards = [create_shard() for _ in range(shard_count)]

    def submit_request(self, shard: int, request: Request[Any]) -> Any:
        return self.shards[shard].execute_request(request)

    submit_scatter = submit_read = submit_request

    def gather_results(self, handles: Sequence[Any]) -> list[Any]:
        return list(handles)

    def close(self) -> None:
        for shard in self.shards:
            shard.close()


def connect_in_process(
    settings: EngineSettings, create_shard: Callable[[], Any]
) -> InProcessTransport:
    return InProcessTransport(settings.cluster.shards, create_shard)
