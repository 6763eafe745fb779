"""`ripplewalk erase`: permanently deletes vertices."""

import logging
import sys
from typing import Annotated

import typer

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.commands.options import EXIT_PARTIAL_FAILURE, CommonOptions
from ripplewalk.stream.support.terminal import format_count

log = logging.getLogger(__name__)


def erase_vertices(
    common: CommonOptions,
    ids: Annotated[
        list[str],
        typer.Argument(
            metavar="ID...",
            help="Vertex ids as stored, including any prefix. - reads one id per line from stdin. "
            "Put -- before an id such as -1.",
        ),
    ],
) -> None:
    """Erase vertices with their edges and vectors, whether or not a daemon is running."""
    from ripplewalk.stream.jobs.erase import erase_vertices as erase_everywhere

    settings = common.load_settings()
    requested = _validate_ids(
        [
            vertex_id
            for argument in ids
            for vertex_id in (_read_stdin_ids() if argument == "-" else [argument])
        ]
    )
    missing = erase_everywhere(settings, requested) if requested else []
    vertices = format_count(len(requested), "vertex", "vertices")
    print(f"erased {len(requested) - len(missing):,} of {vertices}")
    for vertex_id in missing:
        log.warning("vertex %r not found", vertex_id)
    if missing:
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def _read_stdin_ids() -> list[str]:
    text = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    return [line.removesuffix("\r") for line in text.split("\n") if line.strip()]


def _validate_ids(ids: list[str]) -> list[str]:
    """Return the distinct `ids`. Raise UsageError if any is invalid, before anything is erased."""
    from ripplewalk.engine.events import MAX_ID_BYTES

    for position, vertex_id in enumerate(ids, 1):
        try:
            byte_count = len(vertex_id.encode())
        except UnicodeError:
            raise UsageError(f"id {position} is not valid UTF-8; nothing was erased") from None
        if not 0 < byte_count <= MAX_ID_BYTES:
            raise UsageError(
                f"id {position} has {byte_count:,} bytes, expected 1 to {MAX_ID_BYTES:,}; "
                "nothing was erased"
            )
    return list(dict.fromkeys(ids))
