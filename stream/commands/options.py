"""The options shared by all commands."""

import logging
from collections.abc import Callable
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

if TYPE_CHECKING:
    from ripplewalk.stream.config.settings import Settings

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Settings file. Default: config.yaml, if it exists."
    ),
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting: a dotted key and a YAML value."),
]
StateOption = Annotated[
    Path | None, typer.Option("--state", metavar="DIR", help="The state directory.")
]
RelationOption = Annotated[
    list[str] | None,
    typer.Option(
        "--relation", metavar="NAME", help="Exclude only neighbours by this relation. Repeatable."
    ),
]
ColumnsOption = Annotated[
    str | None,
    typer.Option("--columns", metavar="NAMES", help="The file's columns, such as src,dst,time."),
]

# The exit status of a command that finished, but rejected some lines or did not find an id.
EXIT_PARTIAL_FAILURE = 3


class CommonOptions(NamedTuple):
    config: ConfigOption = None
    assignments: SetOption = None
    state: StateOption = None

    def load_settings(self) -> Settings:
        from ripplewalk.stream.config.loader import load_settings

        return load_settings(self.config, self.assignments or [], self.state)


def exit_if_rejected(count: int, message: str) -> None:
    if count:
        logging.getLogger(__name__).warning("%s %s", f"{count:,}", message)
        raise typer.Exit(EXIT_PARTIAL_FAILURE)


def add_common_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's first parameter with the fields of CommonOptions, for typer to read."""
    _, *command_parameters = signature(command).parameters.values()

    @wraps(command)
    def invoke_command(**arguments: Any) -> None:
        common = CommonOptions(*map(arguments.pop, CommonOptions._fields))
        command(common, **arguments)

    parameters = [*command_parameters, *signature(CommonOptions).parameters.values()]
    invoke_command.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return invoke_command
