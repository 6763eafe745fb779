"""The settings of surprising edges."""

from pathlib import Path

from pydantic import Field

from ripplewalk.engine.settings import Duration, Section
from ripplewalk.stream.kafka.settings import Topic


class SurprisesSettings(Section):
    window: Duration = 3600.0
    """/v1/surprises lists edges that were read within the last one to two windows."""
    min_degree: int = Field(5, ge=0)
    """The endpoint and the topic skip edges at a vertex of lower degree, as unreliable."""
    topic: Topic | None = None
    """A topic that receives the most surprising new edges."""
    share: float = Field(0.01, gt=0, le=1)
    """The fraction of scored edges that is sent to the topic."""
    file: Path | None = None
    """Append every new edge's score to this JSON Lines file: a backtest, with run --step."""
