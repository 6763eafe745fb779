"""`ripplewalk backup`: writes a consistent copy of the state."""

from pathlib import Path
from typing import Annotated

import typer

from ripplewalk.stream.commands.options import CommonOptions
from ripplewalk.stream.support.terminal import (
    escape_control_characters,
    format_count,
    show_progress,
)


def create_backup(
    common: CommonOptions,
    directory: Annotated[
        Path, typer.Argument(metavar="DIR", help="A new or empty directory, or an unused backup.")
    ],
) -> None:
    """Write a consistent copy that opens as --state DIR, whether or not a daemon is running."""
    from ripplewalk.engine.store.backup import create_backup as copy

    settings = common.load_settings()
    with show_progress("copying", "MB") as report:
        head = copy(settings.state, directory, lambda size: report(size / 1e6, None))
    vertices, edges = (
        format_count(head.vertices, "vertex", "vertices"),
        format_count(head.edges, "edge"),
    )
    print(escape_control_characters(f"copied {vertices} and {edges} to {directory}"))
