"""Computes the training work for each endpoint of a changed edge, in full refreshes."""

import numpy as np

from ripplewalk.engine.graph.graph import GraphDelta
from ripplewalk.engine.training.queue import create_work_items

# The work for a vertex whose neighbours are already trained. A new vertex whose neighbours have
# pending work needs more, up to a full refresh.
WORK_AFTER_WARM_START = 0.357
# These factors multiply the fraction of a vertex's weight that was added or removed. A trained
# vector stays mostly valid when edges are added, but not when they are removed.
_ADDITION_FACTOR, _REMOVAL_FACTOR = 0.215, 1.0
# The work added per edge, regardless of degree, which keeps dense graphs and old vertices current.
_WORK_PER_EDGE = 0.006
# `_ADDITION_FACTOR` and `_WORK_PER_EDGE` are tuned for `_REFERENCE_VERTEX_COUNT` vertices.
# One edge affects more of a small graph, so they scale up for smaller graphs and down for larger.
_REFERENCE_VERTEX_COUNT, _SCALE_EXPONENT, _SCALE_BOUNDS = 8000, 0.2, (0.55, 1.4)


def compute_required_work(delta: GraphDelta, vertex_count: int, pending_count: int) -> np.ndarray:
    """Return a WORK item for each endpoint of each change in `delta`. A self-loop needs no work.

    `pending_count` is the number of vertices that are new or have pending work.
    """
    edges, stale, edge_fraction = (
        delta.edges,
        delta.change_fractions[:, :2],
        delta.change_fractions[:, 2:],
    )
    vertex_count, (min_scale, max_scale) = max(vertex_count, 1), _SCALE_BOUNDS
    scale = min(
        max((_REFERENCE_VERTEX_COUNT / vertex_count) ** _SCALE_EXPONENT, min_scale), max_scale
    )
    is_decrease = (delta.new_weights < delta.old_weights)[:, None]
    full_amount = np.where(
        is_decrease, 1, min(max(pending_count / vertex_count, WORK_AFTER_WARM_START), 1)
    )
    partial_amount = (
        np.where(is_decrease, _REMOVAL_FACTOR, _ADDITION_FACTOR * scale) * stale
        + _WORK_PER_EDGE * scale * edge_fraction
    )
    rows = np.stack((edges["src"], edges["dst"]), axis=1)
    return create_work_items(
        rows.ravel(), np.where(stale < 1, partial_amount, full_amount).ravel(), stale.ravel()
    )
