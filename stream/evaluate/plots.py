"""The plots of `ripplewalk evaluate`, as PNG files."""

from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from sklearn.manifold import TSNE

from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.vectors.published import l2_normalize
from ripplewalk.stream.evaluate.classify import Labels
from ripplewalk.stream.evaluate.history import History
from ripplewalk.stream.evaluate.links import TOP_K
from ripplewalk.stream.evaluate.walks import generate_walks
from ripplewalk.stream.support.terminal import escape_control_characters

# Labels and file names are user input, so "$" must not start a mathtext formula.
matplotlib.rcParams.update(
    {
        "text.parse_math": False,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "legend.frameon": False,
    }
)

_MAX_TSNE_VERTICES = 2000
_COLOURS = [f"C{number}" for number in (0, 1, 2, 3, 4, 5, 6, 8, 9)]  # omits C7, which is grey
_WALKS_PER_VERTEX = 5


class PlotWriter:
    def __init__(self, directory: Path) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._directory = directory
        self._has_plotted_tsne = False

    def plot_f1_curves(self, results: list[dict[str, Any]]) -> None:
        figure = _create_figure(10, 4)
        names = list(dict.fromkeys(result["vectors"] for result in results))
        for axes, metric in zip(figure.subplots(1, 2), ("Micro", "Macro"), strict=True):
            for name in names:
                model_results = [result for result in results if result["vectors"] == name]
                scores = [result[f"{metric.lower()}_f1"] for result in model_results]
                axes.plot([result["share"] for result in model_results], scores, marker="o")
            axes.set(xlabel="fraction of labels used for training", ylabel=f"{metric}-F1")
            axes.xaxis.set_major_formatter(PercentFormatter(1))
        figure.legend(axes.lines, map(_truncate_label, names), loc="outside right upper")
        figure.savefig(self._directory / "f1.png")

    def plot_tsne(self, labels: Labels, name: str, vectors: np.ndarray) -> None:
        """Plot a t-SNE of the first model only, coloured by each vertex's rarest plotted label."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(vectors.any(axis=1)))[
            :_MAX_TSNE_VERTICES
        ]
        if self._has_plotted_tsne or len(rows) < 4:
            return
        self._has_plotted_tsne = True
        layout = TSNE(perplexity=min(30, (len(rows) - 1) / 3), max_iter=500, random_state=0)
        (x, y), truth = (
            layout.fit_transform(l2_normalize(vectors[rows])).T,
            labels.indicator_matrix[rows],
        )
        plotted_labels = np.argsort(-truth.sum(axis=0), kind="stable")[: len(_COLOURS)]
        group = np.full(len(rows), -1)
        for label in plotted_labels:
            group[truth[:, label]] = label
        figure = _create_figure(8, 6)
        axes = figure.subplots()
        axes.scatter(x[group < 0], y[group < 0], s=8, color="0.85")
        handles = [
            axes.scatter(x[group == label], y[group == label], s=8, color=colour)
            for label, colour in zip(plotted_labels, _COLOURS, strict=False)
        ]
        names = [_truncate_label(labels.names[label]) for label in plotted_labels]
        figure.legend(handles, names, loc="outside right upper", markerscale=2, title="label")
        axes.set_title(f"{_truncate_label(name)}: t-SNE of {len(rows):,} vertices")
        axes.set_axis_off()
        figure.savefig(self._directory / "map.png")

    def plot_link_scores(self, results: list[dict[str, Any]]) -> None:
        figure = _create_figure(10, 1.2 + 0.4 * len(results))
        names = [
            _truncate_label(r["vectors"]) + " *" * r["may_have_seen_test_links"] for r in results
        ]
        metric_labels = {
            "auc": "AUC against degree-matched non-edges",
            f"recall_at_{TOP_K}": f"recall@{TOP_K}",
        }
        for axes, metric in zip(figure.subplots(1, 2, sharey=True), metric_labels, strict=True):
            bars = axes.barh(range(len(names)), [r[metric] for r in results], tick_label=names)
            axes.bar_label(bars, fmt="%.3f", padding=3)
            axes.set_xlabel(metric_labels[metric])
            axes.margins(x=0.12)
        axes.invert_yaxis()
        figure.savefig(self._directory / "links.png")

    def plot_visit_counts(self, history: History, settings: EngineSettings) -> None:
        visits = np.zeros(len(history.vertex_ids), np.int64)
        for walks in generate_walks(
            history, _WALKS_PER_VERTEX, settings.deepwalk.length, settings.seed
        ):
            visits += np.bincount(walks.ravel(), minlength=len(visits))
        counts, vertices = np.unique(visits[visits > 0], return_counts=True)
        figure = _create_figure(6, 4.5)
        axes = figure.subplots()
        axes.loglog(counts, np.cumsum(vertices[::-1])[::-1], ".", markersize=4)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter("{x:,.0f}")
            axis.set_minor_formatter("")
        axes.set(xlabel="visits", ylabel="vertices with at least that many")
        axes.set_title(f"{_WALKS_PER_VERTEX} walks per vertex. A power law is a straight line.")
        figure.savefig(self._directory / "visits.png")


def _create_figure(width: float, height: float) -> Figure:
    return Figure((width, height), dpi=120, layout="constrained")


def _truncate_label(text: str) -> str:
    return escape_control_characters(text if len(text) <= 30 else f"...{text[-27:]}")
