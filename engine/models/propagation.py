"""Kernels that update a vertex's vectors from its neighbours', without gradients or sampling.

The warm start and smoothing are built from them.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.adjacency import get_entries, get_list_weight, prefetch_header
from ripplewalk.engine.graph.graph import Adjacency, get_degree
from ripplewalk.engine.runtime.jit import inlined, kernel
from ripplewalk.engine.runtime.simd import (
    compute_partial_dot,
    load_row,
    prefetch,
    prefetch_row,
    reduce_sum,
    store_row,
    zeros_like,
)
from ripplewalk.engine.sampling.local import EITHER
from ripplewalk.engine.vectors.table import ModelParameters

UNLIMITED_NEIGHBOURS = 1 << 30  # a value of `max_neighbours` that no degree reaches
_PREFETCH_DISTANCE = 8  # the prefetch distance, in neighbours
_EPSILON = np.float32(1e-12)  # a vector with at most this norm is treated as zero


class Flow(NamedTuple):
    """A row's side `target` is computed from the side `source` of its neighbours."""

    source: int
    target: int
    direction: int = EITHER  # the direction of the edges to follow, on a directed graph


class Neighbourhood(NamedTuple):
    """Parameters for computing the mean of a row's neighbours."""

    graph: Adjacency
    unweighted: float  # the fraction of the mean that ignores weights
    max_neighbours: int = (
        UNLIMITED_NEIGHBOURS  # a longer list is subsampled to this many evenly spaced neighbours
    )


@inlined
def _compute_norm(vector: np.ndarray) -> float:
    return np.sqrt(reduce_sum(compute_partial_dot(vector, vector)))


@inlined
def _get_slot(parameters: ModelParameters, row: int, side: int) -> int:
    return np.int64(row) * parameters.scalars.shape[1] + side


@inlined
def _prefetch_rows(
    graph: Adjacency, parameters: ModelParameters, rows: np.ndarray, index: int, side: int
) -> None:
    """Prefetch the data of upcoming rows. Each stage depends on the previous stage's result."""
    lists, last = graph.lists, len(rows) - 1
    prefetch(lists.heads, rows[min(index + 12, last)] << graph.directed)
    prefetch_header(lists, rows[min(index + 6, last)] << graph.directed)
    for neighbour in get_entries(lists, rows[min(index + 2, last)] << graph.directed)[0][
        :_PREFETCH_DISTANCE
    ]:
        prefetch_row(
            parameters.vectors, _get_slot(parameters, neighbour, side), parameters.lane_groups
        )


@inlined
def _compute_mean(
    neighbourhood: Neighbourhood, parameters: ModelParameters, row: int, flow: Flow, phase: int
) -> np.ndarray:
    """Return the neighbours' mean, or zero if there are none. `phase` offsets the subsampling."""
    graph, vectors, lane_groups = neighbourhood.graph, parameters.vectors, parameters.lane_groups
    lists, first = graph.lists, np.int64(row) << graph.directed
    last = first + graph.directed
    if graph.directed and flow.direction != EITHER:
        first = last = first + flow.direction
    degree, strength = 0, 0.0
    for list_index in range(first, last + 1):
        degree += lists.heads[list_index].degree
        strength += get_list_weight(lists, list_index)
    stride, uniform_weight = (
        max(degree - 1, 0) // neighbourhood.max_neighbours + 1,
        neighbourhood.unweighted / degree,
    )
    weighted_sum, mass = zeros_like(load_row(vectors, 0, lane_groups)), _EPSILON
    for list_index in range(first, last + 1):
        neighbours, values, step = get_entries(lists, list_index)
        for index in range(phase % stride, len(neighbours), stride):
            if index + _PREFETCH_DISTANCE < len(neighbours) and stride == 1:
                prefetch_row(
                    vectors,
                    _get_slot(parameters, neighbours[index + _PREFETCH_DISTANCE], flow.source),
                    lane_groups,
                )
            coefficient = np.float32(
                uniform_weight + values[step * index] / strength * (1 - neighbourhood.unweighted)
            )
            neighbour_vector = load_row(
                vectors, _get_slot(parameters, neighbours[index], flow.source), lane_groups
            )
            weighted_sum, mass = weighted_sum + neighbour_vector * coefficient, mass + coefficient
    return weighted_sum * (np.float32(1) / mass)


@kernel
def _write_means(
    neighbourhood: Neighbourhood,
    parameters: ModelParameters,
    rows: np.ndarray,
    flow: Flow,
    out: np.ndarray,
) -> None:
    for index, row in enumerate(rows):
        _prefetch_rows(neighbourhood.graph, parameters, rows, index, flow.source)
        store_row(out, index, _compute_mean(neighbourhood, parameters, row, flow, index))


def compute_neighbour_means(
    neighbourhood: Neighbourhood,
    parameters: ModelParameters,
    rows: np.ndarray,
    flow: Flow,
    dtype: type = np.float32,
) -> np.ndarray:
    """Return the mean of each row's neighbours. The `dtype` np.uint16 gives float16 bits."""
    out: np.ndarray = np.empty((len(rows), parameters.vectors.shape[2]), dtype)
    _write_means(neighbourhood, parameters, rows, flow, out)
    return out


@kernel
def _write_vectors(
    parameters: ModelParameters, rows: np.ndarray, side: int, out: np.ndarray
) -> None:
    for index, row in enumerate(rows):
        store_row(
            out,
            index,
            load_row(parameters.vectors, _get_slot(parameters, row, side), parameters.lane_groups),
        )


def gather_vectors(parameters: ModelParameters, rows: np.ndarray, side: int) -> np.ndarray:
    out = np.empty((len(rows), parameters.vectors.shape[2]), np.float32)
    _write_vectors(parameters, rows, side, out)
    return out


@inlined
def _store_scaled_vector(
    parameters: ModelParameters, row: int, side: int, vector: np.ndarray, length: float
) -> None:
    norm = _compute_norm(vector)
    if norm > _EPSILON:
        store_row(parameters.vectors, _get_slot(parameters, row, side), vector * (length / norm))


@kernel
def store_scaled_vectors(
    parameters: ModelParameters, rows: np.ndarray, side: int, vectors: np.ndarray, length: float
) -> None:
    """Store `vectors`, scaled to `length`. A row whose new vector is zero is unchanged."""
    for index, row in enumerate(rows):
        _store_scaled_vector(
            parameters, row, side, load_row(vectors, index, parameters.lane_groups), length
        )


@kernel
def propagate_means(
    neighbourhood: Neighbourhood,
    parameters: ModelParameters,
    rows: np.ndarray,
    flow: Flow,
    length: float,
) -> None:
    """Replace each row with the mean of its neighbours, scaled to `length`."""
    for index, row in enumerate(rows):
        _prefetch_rows(neighbourhood.graph, parameters, rows, index, flow.source)
        _store_scaled_vector(
            parameters,
            row,
            flow.target,
            _compute_mean(neighbourhood, parameters, row, flow, 0),
            length,
        )


@inlined
def _rotate_vector(
    parameters: ModelParameters,
    row: int,
    side: int,
    mean: np.ndarray,
    centres: np.ndarray,
    amount: float,
) -> None:
    """Rotate a row's vector towards the mean of its neighbours, preserving its norm.

    Both are measured from their `centres`: the mean of all rows, and the mean of all such means.
    Otherwise the component that all rows have in common would grow with each rotation.
    """
    vectors, lane_groups, slot = (
        parameters.vectors,
        parameters.lane_groups,
        _get_slot(parameters, row, side),
    )
    if _compute_norm(mean) > _EPSILON:
        mean = mean - load_row(centres, 1, lane_groups)
        vector = load_row(vectors, slot, lane_groups) - load_row(centres, 0, lane_groups)
        length = _compute_norm(vector)
        vector = vector + mean * (amount * length / (_compute_norm(mean) + _EPSILON))
        store_row(
            vectors,
            slot,
            vector * (length / (_compute_norm(vector) + _EPSILON))
            + load_row(centres, 0, lane_groups),
        )
        parameters.row_versions[row] = parameters.current_version[0]


@kernel
def rotate_rows_to_neighbours(
    neighbourhood: Neighbourhood,
    parameters: ModelParameters,
    rows: np.ndarray,
    flow: Flow,
    centres: np.ndarray,
    strength: float,
    degree_power: float,
    phase: int,
) -> None:
    """Rotate each row towards its neighbours, by `strength * degree ** degree_power`."""
    for index, row in enumerate(rows):
        _prefetch_rows(neighbourhood.graph, parameters, rows, index, flow.source)
        amount = strength * np.float32(get_degree(neighbourhood.graph, row)) ** np.float32(
            degree_power
        )
        _rotate_vector(
            parameters,
            row,
            flow.target,
            _compute_mean(neighbourhood, parameters, row, flow, phase + index),
            centres,
            amount,
        )


@kernel
def rotate_rows_to_means(
    parameters: ModelParameters,
    rows: np.ndarray,
    side: int,
    neighbour_means: np.ndarray,
    centres: np.ndarray,
    strength: float,
) -> None:
    for index, row in enumerate(rows):
        _rotate_vector(
            parameters,
            row,
            side,
            load_row(neighbour_means, index, parameters.lane_groups),
            centres,
            strength,
        )
