"""The settings that the engine reads. A field's docstring is its entry in the reference."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.model_specs import HIERARCHICAL, SPECS, ModelSpec
from ripplewalk.engine.runtime.directories import require_local_path

MAX_DIMENSIONS = 1024  # maximum vector length, and the size of a stack buffer in kernels
MAX_SHARDS = 64  # the set of shards with a replica of a vertex is a 64-bit mask
_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def _parse_duration(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d|w)", value.strip())
    if not match:
        raise ValueError("expected a duration such as 90s, 15m, 12h or 30d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _validate_local_directory(directory: Path) -> Path:
    try:
        return require_local_path(directory)
    except UsageError as error:
        raise ValueError(str(error)) from None  # pydantic then adds the setting's name


LocalDirectory = Annotated[Path, AfterValidator(_validate_local_directory)]
Duration = Annotated[float, BeforeValidator(_parse_duration), Field(gt=0, allow_inf_nan=False)]
ModelName = Literal[*SPECS]  # type: ignore[valid-type]


class Section(BaseModel):
    """A group of settings that rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


class GraphSettings(Section):
    directed: bool = False
    """Whether a to b and b to a are different edges."""
    repeats: Literal["sum", "replace"] = "sum"
    """Whether a repeated edge adds its weight or replaces it."""
    expire_after: Duration | None = None
    """Drop an edge not seen for this long by event time, such as 30d."""
    unweighted: float = Field(0.05, ge=0, le=1)
    """The fraction of steps and edge samples that ignore weights, to cover low-weight edges."""
    ignore_ids: list[str] = Field(default=[])
    """Placeholder ids such as unknown. An event that names one is dropped and counted."""


class DeepWalkSettings(Section):
    objective: Literal["negative", "hierarchical"] = "negative"
    """Negative sampling, or hierarchical softmax over a Huffman tree."""
    walks: int = Field(28, ge=1, le=1000)
    """Walks in one full refresh of a vertex. Quality and CPU time rise with it."""
    length: int = Field(20, ge=2, le=200)
    """Vertices in a walk."""
    window: int | None = Field(None, ge=1, le=20)
    """How many steps to each side a vertex predicts. By default 2, or 10 if hierarchical."""
    restart: float = Field(0.0, ge=0, lt=1)
    """The probability at each step that a walk returns to its start."""
    self_avoiding: bool = False
    """Whether a walk avoids the vertices that it has visited, where possible."""
    p: float = Field(1.0, ge=0.01, le=100)
    """node2vec's return parameter: above 1, a walk seldom returns to the previous vertex."""
    q: float = Field(1.0, ge=0.01, le=100)
    """node2vec's in-out parameter: above 1 a walk is breadth-first, and below 1 depth-first."""


class LineSettings(Section):
    samples: int = Field(450, ge=1, le=100_000)
    """Edge samples for each model in one full refresh of a vertex. line1 takes four fifths."""
    importance: Literal["degree", "pagerank"] = "degree"
    """The measure that sets how often edges are sampled at a vertex."""
    expand_below: int = Field(0, ge=0, le=10_000)
    """A vertex with fewer edges also learns from its neighbours' neighbours. 0 is off."""


class ClusterSettings(Section):
    shards: int = Field(1, ge=1, le=MAX_SHARDS)
    """The Ray actors that hold the graph. 1 needs no Ray. Only rebuild changes a state's number."""
    address: str | None = Field(None, min_length=1)
    """A running Ray cluster, as HOST:PORT or auto. By default a private one starts on loopback."""


class EngineSettings(Section):
    seed: int = Field(1, ge=0, lt=2**63)
    """Seeds every random choice. With one thread, a file gives the same vectors twice."""
    threads: int | None = Field(None, ge=1, le=1024)
    """Training threads in each shard. By default the usable cores, which private shards share."""
    models: list[ModelName] = Field(default=["deepwalk", "line1", "line2"], min_length=1)
    """The models to train: deepwalk, line1, line2, line_joint."""
    dimensions: int = Field(128, ge=2, le=MAX_DIMENSIONS)
    """The length of each model's vectors."""
    graph: GraphSettings = GraphSettings()
    deepwalk: DeepWalkSettings = DeepWalkSettings()
    line: LineSettings = LineSettings()
    cluster: ClusterSettings = ClusterSettings()

    @property
    def specs(self) -> dict[str, ModelSpec]:
        """The enabled models, by name."""
        specs = dict(SPECS)
        if self.deepwalk.objective == "hierarchical":
            specs[HIERARCHICAL.name] = HIERARCHICAL
        return {name: specs[name] for name in self.models}

    def require_shardable_settings(self) -> None:
        """Raise UsageError if a sharded run enables a method that needs the whole graph."""
        specs = self.specs.values()
        uses_pagerank = (
            any(spec.draws_by_importance for spec in specs) and self.line.importance == "pagerank"
        )
        for setting, is_used in (
            ("deepwalk.objective: hierarchical", HIERARCHICAL in specs),
            ("line.importance: pagerank", uses_pagerank),
        ):
            if is_used and self.cluster.shards > 1:
                raise UsageError(
                    f"{setting} needs the whole graph in one process, and cluster.shards is "
                    f"{self.cluster.shards}: change one of them"
                )
