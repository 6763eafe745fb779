"""`ripplewalk serve`: runs a read replica."""

import logging
import time
from contextlib import closing

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.commands.options import CommonOptions

log = logging.getLogger(__name__)


def serve_replica(common: CommonOptions) -> None:
    """Serve queries as a stateless read replica that consumes the change feed."""
    from ripplewalk.stream.support.signals import StopSignal

    stop = StopSignal()
    settings = common.load_settings()
    if not (topic := settings.changes.topic):
        raise UsageError("a replica requires the change feed: set changes.topic as on the daemon")

    from ripplewalk.stream.replica.replica import Replica
    from ripplewalk.stream.support.memory_guard import get_memory_limit
    from ripplewalk.stream.web.server import WebServer

    with (
        closing(Replica(settings.kafka, topic, get_memory_limit(settings.memory))) as replica,
        WebServer(settings.http, replica.backend) as web,
    ):
        log.info("serving a replica of topic %s at %s", topic, web.url)
        while not stop:
            replica.check()
            time.sleep(0.2)
