"""Full retraining with gensim's skip-gram, by default with the DeepWalk paper's settings."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.commands import ROOT, get_peers_python
from ripplewalk.engine.settings import EngineSettings

PAPER_WALKS, PAPER_LENGTH, PAPER_WINDOW = 80, 40, 10


def train_skip_gram(
    walks: np.ndarray, vertex_count: int, visit_counts: np.ndarray | None = None, **overrides: Any
) -> tuple[np.ndarray, float]:
    """Return vectors indexed by vertex (zeros for unvisited vertices) and the training CPU time.
    If `walks` is only a sample, `visit_counts` gives each vertex's frequency in all walks."""
    options = {"window": PAPER_WINDOW, "hs": 1, "negative": 0, "sample": 0, "workers": 1}
    options |= {"vector_size": EngineSettings().dimensions, **overrides}
    with tempfile.TemporaryDirectory() as directory:
        input_path, output_path = Path(directory, "input.npz"), Path(directory, "output.npz")
        optional: dict[str, Any] = {} if visit_counts is None else {"visit_counts": visit_counts}
        np.savez(input_path, walks=walks, vertex_count=vertex_count, **optional)
        command = [get_peers_python(), "-m", "benchmarks.word2vec", input_path, output_path]
        subprocess.run([*map(str, command), json.dumps(options)], cwd=ROOT, check=True)
        with np.load(output_path) as result:
            return result["vectors"], float(result["cpu_seconds"])
