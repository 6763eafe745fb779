from collections import Counter
from contextlib import closing

import numpy as np
import pytest
from scipy.stats import chisquare

from ripplewalk.engine.events import REMOVE, Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.graph.graph import Graph
from ripplewalk.engine.sampling.global_samplers import UNIFORM_FRACTION, WEIGHTED_FRACTION
from ripplewalk.engine.sampling.local import (
    EITHER,
    IN,
    OUT,
    EdgeSampleParameters,
    WalkParameters,
    draw_edge_samples,
    draw_walks,
    expand_work_items,
)
from ripplewalk.engine.sampling.weighted import WeightedSampler
from ripplewalk.engine.settings import EngineSettings, GraphSettings
from ripplewalk.engine.training.queue import create_work_items
from tests.engine.graph.test_graph import apply_changes

pytestmark = pytest.mark.fast

DRAW_COUNT = 40_000


def create_rng_state():
    return np.ones(16, np.uint64)


def assert_distribution_matches(drawn, masses):
    counts = Counter(drawn.tolist())
    assert set(counts) <= set(masses)
    expected = np.array(list(masses.values())) / sum(masses.values()) * len(drawn)
    assert chisquare([counts[key] for key in masses], expected).pvalue > 0.001


def build_graph(edges, directed=False):
    graph = Graph(GraphSettings(directed=directed, repeats="replace"), 400, 1 << 22)
    apply_changes(graph, *zip(*edges, strict=True))
    return graph


def sample_walks(graph, start, length, **parameters):
    out = np.empty((DRAW_COUNT, length), np.int32)
    draw_walks(
        graph.adjacency,
        np.full(DRAW_COUNT, start, np.int32),
        WalkParameters(**parameters),
        create_rng_state(),
        out,
    )
    return out


def sample_neighbours(graph, centre, *parameters):
    out = np.empty((DRAW_COUNT, 4), np.int32)
    centres = np.full(DRAW_COUNT, centre, np.int32)
    return out[
        : draw_edge_samples(
            graph.adjacency, centres, EdgeSampleParameters(*parameters), create_rng_state(), out
        ),
        1:,
    ].ravel()


@pytest.mark.parametrize("alias_tables", [False, True])
@pytest.mark.parametrize("degree", [3, 16, 17, 300])
def test_walks_and_edge_samples_reflect_inserts_updates_and_removals(degree, alias_tables):
    rng, weights = np.random.default_rng(1), dict.fromkeys(range(1, degree + 1), 2.0)
    graph = build_graph([(0, neighbour, weight) for neighbour, weight in weights.items()])
    for iteration in range(4):
        assert_distribution_matches(sample_walks(graph, 0, 2)[:, 1], weights)
        if alias_tables:  # the next changes must invalidate the tables
            graph.prepare_draws(400)
            assert bool(graph.adjacency.lists.alias_offsets[0]) == (iteration > 0)
        assert_distribution_matches(sample_neighbours(graph, 0, OUT), weights)
        for neighbour in [*rng.choice(list(weights), degree // 2).tolist(), 350 + iteration]:
            weights[neighbour] = rng.uniform(0.5, 9)
            apply_changes(graph, [neighbour], [0], weights[neighbour])
        apply_changes(graph, [0], [removed := next(iter(weights))], op=REMOVE)
        del weights[removed]


def test_unweighted_fraction_of_steps_ignores_weights():
    graph = build_graph([(0, 1, 1e9), (0, 2, 1e-6)])
    for _ in ("from the tree", "from the alias table"):
        assert_distribution_matches(
            sample_walks(graph, 0, 2, unweighted=0.2)[:, 1], {1: 0.9, 2: 0.1}
        )
        graph.prepare_draws(3)


def test_samples_respect_direction_and_walks_reverse_at_sinks():
    graph = build_graph([(0, 1, 1), (0, 2, 3), (3, 0, 4)], directed=True)
    assert_distribution_matches(sample_neighbours(graph, 0, OUT), {1: 1, 2: 3})
    assert_distribution_matches(sample_neighbours(graph, 0, EITHER), {1: 1, 2: 3, 3: 4})
    assert set(sample_neighbours(graph, 0, IN)) == {3}
    assert len(sample_neighbours(graph, 1, OUT)) == 0
    assert set(map(tuple, sample_walks(graph, 3, 4).tolist())) == {(3, 0, 1, 0), (3, 0, 2, 0)}


def test_only_low_degree_vertices_sample_two_hop_neighbours():
    graph = build_graph([(0, 1, 1), (1, 2, 1), (1, 3, 2)])
    assert_distribution_matches(
        sample_neighbours(graph, 0, OUT, 3), {1: 2, 0: 0.25, 2: 0.25, 3: 0.5}
    )
    assert set(sample_neighbours(graph, 1, OUT, 3)) == {0, 2, 3}


def test_node2vec_biases_the_second_step():
    graph = build_graph([(0, 1, 1), (0, 2, 1), (1, 2, 2), (1, 3, 3)])
    drawn = sample_walks(graph, 0, 3, p=4.0, q=0.5)
    assert_distribution_matches(drawn[drawn[:, 1] == 1, 2], {0: 1 / 4, 2: 2, 3: 3 / 0.5})


def test_walks_restart_with_configured_probability():
    graph = build_graph([(row, row + 1, 1) for row in range(9)], directed=True)
    assert_distribution_matches(sample_walks(graph, 0, 3, restart=0.25)[:, 2], {0: 4, 1: 3, 2: 9})


def test_self_avoiding_walks_revisit_only_if_all_neighbours_are_visited():
    ring = build_graph([(row, (row + 1) % 8, 1) for row in range(8)])
    drawn = sample_walks(ring, 0, 9, self_avoiding=True)
    assert (np.sort(drawn[:, :8]) == np.arange(8)).all()
    assert ring.get_weights(drawn[:, 7], drawn[:, 8]).all()


def test_weighted_sampler_tracks_increased_decreased_and_zero_masses():
    def set_masses(rows, values):
        masses[rows] = values
        sampler.update_masses(rows)

    rng, masses = np.random.default_rng(2), np.zeros(100)
    sampler = WeightedSampler(100, masses.take)
    assert len(sampler.draw_rows(5, create_rng_state())) == 0
    for iteration, scale in enumerate([1, 1, 3, 0.2, 1, 1], 1):
        rows = rng.choice(15 * iteration, 12, replace=False)
        values = rng.uniform(0.5, 4, 12) * scale * (np.arange(12) > 2)
        set_masses(rows[-1:], 1e25)
        for changed, new_masses in ((rows, values), (rows[:6], values[5::-1])):
            set_masses(changed, new_masses)
            assert_distribution_matches(
                sampler.draw_rows(DRAW_COUNT, create_rng_state()),
                {r: m for r, m in enumerate(masses) if m},
            )
    set_masses(np.arange(100), 0)
    assert len(sampler.draw_rows(5, create_rng_state())) == 0


def test_small_work_amounts_are_expanded_proportionally():
    work, out, rng = (
        create_work_items([4, 5], [0.01, 0.03], 0),
        np.empty(3, np.int32),
        create_rng_state(),
    )
    drawn = [row for _ in range(5000) for row in out[: expand_work_items(work, 10.0, rng, out)]]
    assert len(drawn) == pytest.approx(2000, rel=0.05)
    assert_distribution_matches(np.array(drawn), {4: 1, 5: 3})


def test_importance_sampling_uses_weights_after_first_non_unit_weight():
    settings = EngineSettings.model_validate({"threads": 1, "dimensions": 16})
    with closing(Engine(settings, 1 << 26)) as engine:
        samplers, degree = engine.models["line1"].context.samplers, np.array([3, 2, 2, 2, 1])
        for events, strength in (
            (Events.from_columns(list("aabad"), list("bccde")), degree),
            (Events.from_columns(["a"], ["b"], 9.0), degree + np.array([9, 9, 0, 0, 0])),
        ):
            engine.apply_events(events)
            engine.train_next_round()
            probabilities = WEIGHTED_FRACTION * strength / strength.sum() + UNIFORM_FRACTION / 5
            probabilities += (1 - WEIGHTED_FRACTION - UNIFORM_FRACTION) * degree / degree.sum()
            assert_distribution_matches(
                samplers.draw_rows_by_importance(DRAW_COUNT, create_rng_state()),
                dict(enumerate(probabilities)),
            )
