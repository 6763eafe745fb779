"""The `ripplewalk` command."""

import atexit
import gc
import io
import os
import sys

import typer

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.runtime.open_files import raise_open_file_limit
from ripplewalk.stream.commands.backup import create_backup
from ripplewalk.stream.commands.demo import start_demo
from ripplewalk.stream.commands.erase import erase_vertices
from ripplewalk.stream.commands.evaluate import evaluate_vectors
from ripplewalk.stream.commands.export import export_vectors
from ripplewalk.stream.commands.feed import feed_edges
from ripplewalk.stream.commands.inspect import inspect_state
from ripplewalk.stream.commands.options import add_common_options
from ripplewalk.stream.commands.rebuild import rebuild_state
from ripplewalk.stream.commands.recommend import print_recommendations
from ripplewalk.stream.commands.run import run_pipeline
from ripplewalk.stream.commands.serve import serve_replica
from ripplewalk.stream.commands.similar import print_similar_vertices
from ripplewalk.stream.support.signals import SignalExit, install_exit_handlers
from ripplewalk.stream.support.terminal import escape_control_characters, start_logging

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # typer's tracebacks can print secrets in local variables
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"ripplewalk {version('ripplewalk')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: bool = typer.Option(
        False, "--version", callback=_print_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Maintain DeepWalk and LINE graph embeddings incrementally from a stream of edges."""


_QUERY_COMMANDS = (inspect_state, print_similar_vertices, print_recommendations, evaluate_vectors)
for _command in (
    run_pipeline,
    feed_edges,
    erase_vertices,
    export_vectors,
    *_QUERY_COMMANDS,
    create_backup,
    rebuild_state,
    serve_replica,
    start_demo,
):
    # Each command is named after its module, so that its function can have a descriptive name.
    app.command(_command.__module__.rpartition(".")[2])(add_common_options(_command))


def main() -> None:
    # Training has its own thread pool. OpenBLAS threads would only compete with it for CPU.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and Kafka fetches allocate many objects but few cycles, so run the GC less often.
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # skips the slow garbage collection at exit
    if isinstance(sys.stdout, io.TextIOWrapper):  # print ids as UTF-8 regardless of the locale
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    raise_open_file_limit()
    start_logging()
    install_exit_handlers()
    try:
        app(prog_name="ripplewalk")
    except (RipplewalkError, OSError, MemoryError) as error:
        lines = (
            escape_control_characters(line)
            for line in f"error: {str(error) or repr(error)}".split("\n")
        )
        print(*lines, sep="\n", file=sys.stderr)
        sys.exit(getattr(error, "exit_status", 1))
    except Exception:
        if SignalExit.last_code is None:
            raise
        sys.exit(SignalExit.last_code)  # the signal interrupted Numba's compiler, which then failed
