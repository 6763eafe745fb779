"""`ripplewalk export`: writes a snapshot of the stored state."""

import logging
from typing import Annotated

import typer

from ripplewalk.engine.snapshot.format_names import Format
from ripplewalk.stream.commands.options import CommonOptions
from ripplewalk.stream.support.terminal import (
    escape_control_characters,
    format_count,
    show_progress,
)

log = logging.getLogger(__name__)


def export_vectors(
    common: CommonOptions,
    location: Annotated[
        str,
        typer.Argument(
            metavar="DIR",
            help="A directory or s3://BUCKET/PREFIX: new, empty or an existing snapshot.",
        ),
    ],
    file_format: Annotated[
        Format, typer.Option("--format", help="The format of the vectors.")
    ] = "npy",
    edges: Annotated[bool, typer.Option("--edges", help="Add the graph as edges.csv.")] = False,
    context: Annotated[bool, typer.Option("--context", help="Add the context vectors.")] = False,
) -> None:
    """Write a snapshot of the stored vectors, whether or not a daemon is running."""
    from ripplewalk.engine.snapshot import sources
    from ripplewalk.engine.snapshot.settings import parse_location

    settings, target = common.load_settings(), parse_location(location)
    with show_progress("exporting", "vertices") as report:
        manifest = sources.export_snapshot(
            settings.state, target, file_format, context, edges, report
        )
    if pending := manifest["pending_vertices"]:
        log.warning(
            "the stored vectors of %s have pending training. A running daemon has "
            "newer ones: POST /v1/snapshots writes those",
            format_count(pending, "vertex", "vertices"),
        )
    vertices = format_count(manifest["vertices"], "vertex", "vertices")
    print(escape_control_characters(f"wrote {vertices} to {location}"))
