"""`ripplewalk rebuild`: trains a new state from the stored graph."""

from pathlib import Path
from typing import Annotated

import typer

from ripplewalk.stream.commands.options import CommonOptions
from ripplewalk.stream.support.terminal import (
    escape_control_characters,
    format_count,
    show_progress,
)


def rebuild_state(
    common: CommonOptions,
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty directory.")],
) -> None:
    """Train a new state from the stored graph under other settings, keeping times and positions."""
    from ripplewalk.engine.pipeline.opening import rebuild_state as retrain
    from ripplewalk.stream.cluster.shard import RayConnector
    from ripplewalk.stream.support.memory_guard import get_memory_limit

    settings = common.load_settings()
    limit, connect = get_memory_limit(settings.memory), RayConnector(settings.memory)
    with show_progress("training", "vertices") as report:
        head = retrain(
            settings.state, directory, settings.get_engine_settings(), limit, report, connect
        )
    vertices, edges = (
        format_count(head.vertices, "vertex", "vertices"),
        format_count(head.edges, "edge"),
    )
    print(escape_control_characters(f"trained {vertices} and {edges} into {directory}"))
