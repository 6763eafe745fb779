"""Random walks and edge samples on the current graph."""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.graph.adjacency import (
    DRAW_BATCH_SIZE,
    draw_neighbours,
    find_neighbour,
    get_list_weight,
)
from ripplewalk.engine.graph.graph import Adjacency, get_degree, get_strength
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.rng import draw_uniform_float, shuffle_array
from ripplewalk.engine.runtime.simd import prefetch

OUT, IN, EITHER = range(3)
_MAX_ATTEMPTS = 64  # after this many rejected draws, a self-avoiding walk revisits a vertex


class WalkParameters(NamedTuple):
    restart: float = 0.0  # the probability of returning to the start at each step
    self_avoiding: bool = False
    p: float = 1.0  # node2vec's return parameter
    q: float = 1.0  # node2vec's in-out parameter
    unweighted: float = 0.0  # the fraction of steps that ignore weights


@inlined
def _draw_steps(
    graph: Adjacency,
    rows: np.ndarray,
    direction: int,
    unweighted: float,
    rng: np.ndarray,
    out: np.ndarray,
) -> None:
    """Draw a neighbour for each of up to DRAW_BATCH_SIZE non-isolated rows. A row with no edge in
    `direction` uses the opposite direction."""
    lists = graph.lists
    for index, row in enumerate(rows):
        out[index] = row << graph.directed
        prefetch(lists.heads, out[index])
    for index in range(len(rows) if graph.directed else 0):
        side = direction
        if direction == EITHER:
            side = draw_uniform_float(rng) * get_strength(
                graph, out[index] >> 1
            ) >= get_list_weight(lists, out[index])
        out[index] += side ^ (lists.heads[out[index] + side].degree == 0)
    draw_neighbours(lists, out, unweighted, rng)


@kernel
def expand_work_items(
    work: np.ndarray, samples_per_unit: float, rng: np.ndarray, out: np.ndarray
) -> int:
    """List each item's row `samples_per_unit * amount` times, randomly rounded and shuffled."""
    count = 0
    remainder = draw_uniform_float(rng)
    for item in work:
        remainder += item.amount * samples_per_unit
        while remainder >= 1 and count < len(out):
            remainder -= 1
            out[count] = item.row
            count += 1
    shuffle_array(rng, out[:count])
    return count


@routine
def _draw_biased_step(
    graph: Adjacency, walk: np.ndarray, index: int, parameters: WalkParameters, rng: np.ndarray
) -> int:
    """Draw walk[index] by rejection sampling, which avoids node2vec's per-edge alias tables."""
    if draw_uniform_float(rng) < parameters.restart:
        return walk[0]
    return_bias = 1.0 if parameters.self_avoiding else 1 / parameters.p
    max_bias = max(1.0, return_bias, 1 / parameters.q)
    row, rejection_count = walk[0], 0
    while rejection_count < _MAX_ATTEMPTS:
        _draw_steps(
            graph, walk[index - 1 : index], OUT, parameters.unweighted, rng, walk[index : index + 1]
        )
        row, visited = walk[index], False
        for earlier in range(index if parameters.self_avoiding else 0):
            visited |= walk[earlier] == row
        rejection_count = rejection_count + 1 if visited else 0
        if visited:
            continue
        if index == 1:
            break
        if row == walk[index - 2]:
            bias = return_bias
        elif (
            parameters.q == 1
            or find_neighbour(graph.lists, walk[index - 2] << graph.directed, row) >= 0
        ):
            bias = 1.0
        else:
            bias = 1 / parameters.q
        if draw_uniform_float(rng) * max_bias < bias:
            break
    return row


@kernel
def draw_walks(
    graph: Adjacency,
    starts: np.ndarray,
    parameters: WalkParameters,
    rng: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill each row of `out` with a walk from the corresponding vertex of `starts`."""
    is_first_order = (
        parameters.restart == 0
        and not parameters.self_avoiding
        and parameters.p == 1
        and parameters.q == 1
    )
    for first in range(0, len(starts), DRAW_BATCH_SIZE):
        walks = out[first : first + DRAW_BATCH_SIZE]
        for walk in range(len(walks)):
            walks[walk, 0] = starts[first + walk]
        for index in range(1, out.shape[1]):
            if is_first_order:
                _draw_steps(
                    graph, walks[:, index - 1], OUT, parameters.unweighted, rng, walks[:, index]
                )
            else:
                for walk in range(len(walks)):
                    walks[walk, index] = _draw_biased_step(
                        graph, out[first + walk], index, parameters, rng
                    )


class EdgeSampleParameters(NamedTuple):
    direction: int
    expand_below: int = 0  # a centre with fewer edges also samples its neighbours' neighbours
    unweighted: float = 0.0  # the fraction of samples that ignore weights


@inlined
def _has_edge(graph: Adjacency, row: int, direction: int) -> bool:
    """Whether a non-isolated row has an edge in `direction`."""
    list_index = (row << graph.directed) + (direction & graph.directed)
    return direction == EITHER or graph.lists.heads[list_index].degree > 0


@kernel
def draw_edge_samples(
    graph: Adjacency,
    centres: np.ndarray,
    parameters: EdgeSampleParameters,
    rng: np.ndarray,
    out: np.ndarray,
) -> int:
    """Fill rows of `out` with a centre vertex and neighbours sampled by edge weight. Centres with
    no edge in the sampling direction are skipped. Return the number of samples."""
    direction, unweighted, count = parameters.direction, parameters.unweighted, 0
    for first in range(0, len(centres), DRAW_BATCH_SIZE):
        batch_start = count
        for centre in centres[first : first + DRAW_BATCH_SIZE]:
            out[count, 0] = centre
            count += not graph.directed or _has_edge(graph, centre, direction)
        samples = out[batch_start:count]
        for column in range(1, out.shape[1]):
            _draw_steps(graph, samples[:, 0], direction, unweighted, rng, samples[:, column])
    for sample in range(count if parameters.expand_below else 0):
        degree_deficit = parameters.expand_below - get_degree(graph, out[sample, 0])
        for column in range(1, out.shape[1]):
            # The fraction of two-hop samples grows from 0 at the threshold to 0.5 at degree 0.
            is_two_hop = 2 * (column - 1) * parameters.expand_below < degree_deficit * (
                out.shape[1] - 1
            )
            if is_two_hop and _has_edge(graph, out[sample, column], direction):
                endpoint = out[sample, column : column + 1]
                _draw_steps(graph, endpoint, direction, unweighted, rng, endpoint)
    return count
