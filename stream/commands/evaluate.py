"""`ripplewalk evaluate`: scores vectors by classification and link prediction."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.runtime.directories import require_local_path
from ripplewalk.stream.commands.options import ColumnsOption, CommonOptions, exit_if_rejected


def _make_file_option(flag: str, help_text: str) -> typer.models.OptionInfo:
    return typer.Option(flag, metavar="FILE", help=help_text)


def evaluate_vectors(
    common: CommonOptions,
    labels: Annotated[
        Path | None, _make_file_option("--labels", "Classify the vertices of this file.")
    ] = None,
    shares: Annotated[str, typer.Option(help="Fractions of the labels to fit on.")] = "0.1,0.5,0.9",
    links: Annotated[
        Literal["held-out", "later"] | None,
        typer.Option(help="Train without some edges, and predict them. Default: held-out."),
    ] = None,
    test_share: Annotated[float, typer.Option(help="The test fraction for --links.")] = 0.1,
    test: Annotated[
        Path | None,
        _make_file_option("--test", "Predict this file's new edges, without retraining."),
    ] = None,
    edges: Annotated[
        Path | None, _make_file_option("--input", "Train on this file in memory, and use no state.")
    ] = None,
    columns: ColumnsOption = None,
    vectors: Annotated[
        list[Path] | None,
        _make_file_option("--vectors", "Also score these: word2vec, .npy or .parquet."),
    ] = None,
    save_training: Annotated[
        Path | None,
        _make_file_option("--save-training", "Write the training edges to this file, as CSV."),
    ] = None,
    plots: Annotated[Path | None, typer.Option(metavar="DIR", help="Write plots here.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, not tables.")] = False,
) -> None:
    """Score vectors by classification and link prediction.

    With --labels alone it only classifies. With no option it predicts held-out links.
    """
    if links and test:
        raise UsageError("--links and --test are mutually exclusive")
    if columns and not edges and not test:
        raise UsageError("--columns applies to a file, so it needs --input or --test")
    if not 0 < test_share < 1:
        raise UsageError("--test-share must be between 0 and 1")
    if save_training and save_training.exists():
        raise UsageError(f"--save-training: {save_training} exists; specify a new file")
    if save_training and not save_training.parent.is_dir():
        raise UsageError(f"--save-training: directory {save_training.parent} does not exist")
    if plots and require_local_path(plots).is_file():
        raise UsageError(f"--plots expects a directory, but {plots} is a file")
    if not links and not test and (save_training or not labels):
        links = "held-out"
    train_fractions = _parse_fractions(shares)
    settings = common.load_settings()
    try:
        from ripplewalk.stream.evaluate.report import EvaluationRequest, build_report
    except ModuleNotFoundError as error:
        hint = "run pip install 'ripplewalk[evaluate]'"
        raise UsageError(f"evaluate needs {error.name}: {hint}") from None
    from ripplewalk.stream.evaluate.tables import format_report
    from ripplewalk.stream.evaluate.target import EvaluationTarget

    request = EvaluationRequest(
        labels, train_fractions, links, test_share, test, vectors or [], save_training, plots
    )
    with EvaluationTarget(settings, edges, columns) as subject:
        report = build_report(subject, request)
    print(json.dumps(report, indent=2) if as_json else format_report(report))
    exit_if_rejected(subject.rejects.count, "lines were rejected and skipped")


def _parse_fractions(text: str) -> list[float]:
    try:
        fractions = sorted({float(fraction) for fraction in text.split(",")})
    except ValueError:
        fractions = []
    if not fractions or not all(0 < fraction < 1 for fraction in fractions):
        raise UsageError("--shares expects numbers between 0 and 1, such as 0.1,0.5,0.9")
    return fractions
