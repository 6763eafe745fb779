"""The settings of the change feed."""

from pydantic import Field

from ripplewalk.engine.settings import Duration, Section
from ripplewalk.stream.kafka.settings import Topic


class ChangesSettings(Section):
    topic: Topic | None = None
    """A compacted topic that receives each vertex's vectors as they change. Replicas read it."""
    distance: float = Field(0.01, ge=0, le=1)
    """A vertex is republished when a vector exceeds this cosine distance from the published one."""
    interval: Duration = 1.0
    """The minimum interval between scans for changed vectors."""
    partitions: int = Field(4, ge=1, le=1000)
    """The topic's partition count, if the daemon has to create it."""
