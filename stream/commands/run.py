"""`ripplewalk run`: runs the daemon on Kafka, or the same pipeline on a file."""

import math
import re
from typing import TYPE_CHECKING, Annotated

import typer

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.commands.options import (
    EXIT_PARTIAL_FAILURE,
    ColumnsOption,
    CommonOptions,
    exit_if_rejected,
)

if TYPE_CHECKING:
    from ripplewalk.stream.support.cutoff import Cutoff

# A year, then optionally a month, a day, and hours, minutes and seconds, with no separators.
_COMPACT_DATE = re.compile(
    r"((?:19|20)\d\d)(?:(0[1-9]|1[0-2])(?:(0[1-9]|[12]\d|3[01])(?:[0-2]\d(?:[0-5]\d){0,2})?)?)?"
)


def run_pipeline(
    common: CommonOptions,
    path: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="FILE", help="Read a file, a directory or - (stdin), and exit."
        ),
    ] = None,
    step: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help="Replay a file as if live: train after every N edges."
        ),
    ] = None,
    columns: ColumnsOption = None,
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Exit once caught up and no training is pending.")
    ] = False,
    until: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="Stop each source at its first event after this time, train, store and exit.",
        ),
    ] = None,
    snapshot_every: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help="Replay with a snapshot for each interval of event time, such as 1d, and exit.",
        ),
    ] = None,
    dry_run: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Print the first N decoded edges. Store nothing."),
    ] = None,
) -> None:
    """Consume edges from Kafka or a file, and update the vectors incrementally."""
    if path == "":
        raise UsageError("--input is empty: specify a file, a directory or - for stdin")
    for flag, value in (("--step", step), ("--columns", columns)):
        if value is not None and path is None:
            raise UsageError(f"{flag} applies to a file, so it needs --input")
    cutoff = (
        None if until is None and snapshot_every is None else _parse_cutoff(until, snapshot_every)
    )
    if cutoff and dry_run:
        raise UsageError("--dry-run cannot be combined with --until or --snapshot-every")
    settings = common.load_settings()
    if dry_run:
        from ripplewalk.stream.jobs.dry_run import print_first_events

        if print_first_events(settings, path, columns, dry_run) and path:
            raise typer.Exit(EXIT_PARTIAL_FAILURE)
    elif path:
        from ripplewalk.stream.jobs.file_run import run_file

        rejected = run_file(settings, path, columns, step, cutoff)
        exit_if_rejected(rejected, "rejected: `ripplewalk inspect --rejects` lists them")
    else:
        from ripplewalk.stream.daemon.daemon import run_daemon

        run_daemon(settings, until_idle, cutoff)


def _parse_cutoff(until: str | None, snapshot_every: str | None) -> Cutoff:
    from pydantic import TypeAdapter, ValidationError

    from ripplewalk.engine.settings import Duration
    from ripplewalk.stream.support.cutoff import Cutoff

    end_time = math.inf if until is None else _parse_until(until)
    try:
        interval = (
            None
            if snapshot_every is None
            else TypeAdapter(Duration).validate_python(snapshot_every)
        )
    except ValidationError:
        raise UsageError("--snapshot-every: expected a duration such as 12h or 30d") from None
    return Cutoff(end_time, interval)


def _parse_until(text: str) -> float:
    """Parse `text` to Unix seconds. A number that is also a compact date requires the prefix @,
    as in GNU date."""
    from ripplewalk.stream.decode.values import RowErrors, read_times

    if match := _COMPACT_DATE.fullmatch(text := text.strip()):
        iso_date = "-".join(match.groups(default="01"))
        raise UsageError(
            f"--until {text} can be a date or Unix time. Write a date in ISO 8601, such as "
            f"{iso_date} or {iso_date}T09:30:00Z, and Unix time as @{text}"
        )
    errors: RowErrors = {}
    seconds = float(read_times([text.removeprefix("@")], "--until", None, errors)[0])
    if errors or math.isnan(seconds):
        raise UsageError(errors.get(0, "--until needs a time, such as 2024-01-31T09:30:00Z"))
    return seconds
