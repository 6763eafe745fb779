"""Format the evaluation report as plain text."""

from collections.abc import Callable, Iterator
from typing import Any

from ripplewalk.stream.evaluate.links import TOP_K
from ripplewalk.stream.support.terminal import escape_control_characters

_Columns = dict[str, Callable[[dict[str, Any]], str]]  # column heading -> cell formatter


def format_report(report: dict[str, Any]) -> str:
    formatters = (
        ("classification", _format_classification),
        ("link_prediction", _format_link_prediction),
    )
    return "\n\n".join(
        "\n".join(format_section(report[key]))
        for key, format_section in formatters
        if key in report
    )


def _format_classification(section: dict[str, Any]) -> Iterator[str]:
    yield f"Classification of {section['vertices']:,} vertices by {section['labels']:,} labels"
    columns: _Columns = {
        "fitted on": lambda result: f"{100 * result['share']:g}%",
        "Micro-F1": lambda result: f"{result['micro_f1']:.1f}",
        "Macro-F1": lambda result: f"{result['macro_f1']:.1f}",
    }
    yield from _format_table(section["results"], columns)


def _format_link_prediction(section: dict[str, Any]) -> Iterator[str]:
    yield (
        f"Prediction of {section['links']:,} {section['split']} links "
        f"({section['left_out']:,} more have an endpoint with no training edge)"
    )
    columns: _Columns = {
        "AUC": lambda result: f"{result['auc']:.3f}",
        f"recall@{TOP_K}": lambda result: f"{result[f'recall_at_{TOP_K}']:.3f}",
    }
    yield from _format_table(section["results"], columns)
    if any(result["may_have_seen_test_links"] for result in section["results"]):
        yield "* Inflated if trained on the test links. Train on the --save-training file instead."


def _format_table(results: list[dict[str, Any]], columns: _Columns) -> Iterator[str]:
    lines = [["vectors", *columns, "missing"]]
    for result in results:
        name = escape_control_characters(result["vectors"]) + " *" * result.get(
            "may_have_seen_test_links", False
        )
        lines.append(
            [
                name,
                *(format_cell(result) for format_cell in columns.values()),
                f"{result['missing']:,}",
            ]
        )
    name_width, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    for name, *cells in lines:
        yield "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
