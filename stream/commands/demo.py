"""`ripplewalk demo`: runs the daemon end to end against an embedded broker."""

import sys
from typing import Annotated

import typer

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.commands.options import EXIT_PARTIAL_FAILURE, ColumnsOption, CommonOptions


def start_demo(
    common: CommonOptions,
    file: Annotated[
        str | None, typer.Argument(help="An edge file. By default, a generated graph.")
    ] = None,
    rate: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=1,
            help="Edges per second. Default: 1,000 for the generated graph, unlimited for a file.",
        ),
    ] = None,
    stay: Annotated[
        bool | None,
        typer.Option(
            "--stay/--no-stay", help="Serve the page until Ctrl-C. Default: on in a terminal."
        ),
    ] = None,
    columns: ColumnsOption = None,
) -> None:
    """Stream a graph through an embedded broker into the daemon, and display the results."""
    from ripplewalk.stream.demo.run import run_demo

    if columns and not file:
        raise UsageError("--columns applies to a file, so it requires the FILE argument")
    if (state := common.state) and state.exists() and (state.is_file() or any(state.iterdir())):
        raise UsageError(f"the demo requires a new state directory, and {state} is not empty")
    if stay is None:
        stay = sys.stdin.isatty() and sys.stdout.isatty()
    if run_demo(common._replace(state=None).load_settings(), state, file, columns, rate, stay):
        raise typer.Exit(EXIT_PARTIAL_FAILURE)
