"""Train on a labelled graph in a single-threaded subprocess, and score the result.

The system may be this checkout, a baseline checkout, or a peer under another Python interpreter.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import ROOT, build_environment
from benchmarks.graphs import LabelledGraph, compute_micro_f1, count_predictions
from ripplewalk.stream.demo.block_model import Order
from ripplewalk.stream.evaluate.embedding import Embedding

_SINGLE_THREAD_ENVIRONMENT = {
    f"{name}_NUM_THREADS": "1" for name in ("RAYON", "NUMBA", "OPENBLAS", "OMP", "MKL")
}


@dataclass(frozen=True)
class Trial:
    name: str
    seed: int
    system: str = "ripplewalk"  # or one of `peers.PEERS`
    settings: dict[str, Any] = field(default_factory=dict)
    order: Order | None = None  # None keeps the file order
    live_edge_count: int = (
        0  # number of trailing edges that arrive live; the preceding edges are a backlog
    )
    step: int = 1000


@dataclass(frozen=True)
class TrialResult:
    path: Path

    @classmethod
    def from_trial(cls, directory: Path, trial: Trial) -> TrialResult:
        return cls(directory.resolve() / f"{trial.name}, {trial.seed}.npz")

    def __getitem__(self, name: str) -> Any:
        """Return a timing that `benchmarks.worker` recorded, or a model's or peer's vectors."""
        with np.load(self.path) as arrays:
            return arrays[name][()]

    def compute_score(self, graph: LabelledGraph, model: str) -> float:
        """Return the Micro-F1 of `model`. It is slow to compute, so it is cached in a file."""
        cache_path = self.path.with_suffix(f".{model}.score")
        if not cache_path.exists():
            cache_path.write_text(
                str(compute_micro_f1(count_predictions(self[model], graph.labels.indicator_matrix)))
            )
        return float(cache_path.read_text())


def run_trials(
    graph: LabelledGraph,
    trials: Sequence[Trial],
    directory: Path,
    checkout: Path = ROOT,
    python: str = sys.executable,
) -> list[TrialResult]:
    """Run the trials that have no result in `directory` yet."""
    directory.mkdir(parents=True, exist_ok=True)
    results = [TrialResult.from_trial(directory, trial) for trial in trials]
    labelled_vertices = Embedding("", graph.history.vertex_ids, np.empty(0)).find_rows(
        graph.labels.ids
    )
    with tempfile.TemporaryDirectory() as temporary_directory:
        jobs = []
        for trial, result in zip(trials, results, strict=True):
            if result.path.exists():
                continue
            graph_path = Path(temporary_directory, f"{trial.order}-{trial.seed}.npz")
            if not graph_path.exists():
                np.savez(
                    graph_path,
                    edges=graph.get_edges(trial.order, trial.seed),
                    wanted=labelled_vertices,
                )
            job = {name: getattr(trial, name) for name in ("system", "seed", "settings", "step")}
            backlog = len(graph.history) - trial.live_edge_count
            jobs.append(
                job | {"graph": str(graph_path), "out": str(result.path), "backlog": backlog}
            )
        if jobs:
            # Each checkout runs its own worker, which matches its engine's API.
            command = [python, "-m", "benchmarks.worker"]
            environment = build_environment(checkout) | _SINGLE_THREAD_ENVIRONMENT
            payload = json.dumps(jobs).encode()
            subprocess.run(command, input=payload, cwd=checkout, env=environment, check=True)
    return results
