"""Compares the SGD kernel with a NumPy reference implementation, on every model's patterns."""

import numpy as np
import pytest

from ripplewalk.engine.events import Events
from ripplewalk.engine.models.base import WorkerState
from ripplewalk.engine.models.deepwalk import (
    build_edge_sample_layout,
    build_negative_sampling,
    build_walk_layout,
)
from ripplewalk.engine.models.hierarchical import RATES
from ripplewalk.engine.models.sgd import OptimizerParameters, allocate_scratch, train_blocks
from ripplewalk.engine.vectors.table import ADAGRAD_ACCUMULATOR, VERTEX
from tests.support.engines import create_test_engine

pytestmark = pytest.mark.fast


def compute_loss(vectors, pairs, positive, negative):
    scores = (vectors[pairs[:, 0]] * vectors[pairs[:, 1]]).sum(1)
    return positive @ np.logaddexp(0, -scores) + negative @ np.logaddexp(0, scores)


def compute_score_gradients(vectors, pairs, positive, negative):
    a, b = pairs.T
    return (positive + negative) / (1 + np.exp(-(vectors[a] * vectors[b]).sum(1))) - positive


def compute_gradient(vectors, pairs, score_gradients):
    a, b = pairs.T
    gradient = np.zeros_like(vectors)
    np.add.at(gradient, a, score_gradients[:, None] * vectors[b])
    np.add.at(gradient, b, score_gradients[:, None] * vectors[a])
    return gradient


def view_as_float16(parameters):
    return parameters.vectors.view(np.float16)


def apply_updates(vectors, steps):
    for row, side, shrink, step in steps:
        vectors[row, side] = (vectors[row, side] * shrink - step).astype(np.float16)


def run_reference_step(parameters, rates, operands, pairs, positive, negative, order=iter):
    """Run one step on `operands`, each (row, side). Return vectors, accumulators and the loss."""
    vectors = np.array(view_as_float16(parameters)[:40], float)
    accumulators, sparsity = np.array(np.moveaxis(parameters.scalars[:40], 2, 0), float)
    old_vectors, terms = vectors[tuple(operands.T)], (pairs, positive, negative)
    gradient = compute_gradient(
        old_vectors, pairs, score_gradients := compute_score_gradients(old_vectors, *terms)
    )

    perturbation = np.random.default_rng(0).normal(size=old_vectors.shape) * 1e-6
    loss_difference = compute_loss(old_vectors + perturbation, *terms) - compute_loss(
        old_vectors - perturbation, *terms
    )
    assert loss_difference == pytest.approx(2 * (gradient * perturbation).sum(), rel=1e-5)

    operand_weights = np.bincount(pairs.ravel(), np.repeat(positive + negative, 2), len(operands))
    pending_updates = []
    for operand, (row, side) in order(list(enumerate(operands))):
        operand_gradient = compute_gradient(vectors[tuple(operands.T)], pairs, score_gradients)[
            operand
        ]
        apply_updates(vectors, pending_updates)
        accumulators[row, side] = (
            accumulators[row, side] * (1 - rates.accumulator_decay)
            + operand_gradient @ operand_gradient
        )
        step = rates.learning_rate / np.sqrt(accumulators[row, side] + 1e-6)
        decay = rates.decay + rates.sparse_decay * sparsity[row, side]
        shrink = max(1 - step * decay * operand_weights[operand], 0.5)
        pending_updates = [(row, side, shrink, step * operand_gradient)]
    apply_updates(vectors, pending_updates)
    return vectors, accumulators, compute_loss(old_vectors, *terms) / (positive + negative).sum()


def create_random_model(name, dimensions, **settings):
    """Create a model of 40 vertices, with parameters large enough to span the sigmoid's range."""
    rng = np.random.default_rng(1)
    engine = create_test_engine(models=[name], dimensions=dimensions, **settings)
    engine.apply_events(
        Events.from_columns(*([str(row // divisor) for row in range(1, 40)] for divisor in (1, 3)))
    )
    engine.train_next_round()
    model = engine.models[name]
    vectors, scalars = (
        view_as_float16(model.parameters)[:40, :, :dimensions],
        model.parameters.scalars[:40],
    )
    vectors[:] = rng.normal(size=vectors.shape) * 1.5 / dimensions**0.25
    scalars[:] = rng.uniform((1, 0), (50, 1), scalars.shape)
    return model


def assert_matches_reference(parameters, loss, expected):
    assert not parameters.vectors[40:80].any()
    assert view_as_float16(parameters)[:40] == pytest.approx(expected[0], rel=1e-3, abs=4e-4)
    assert parameters.scalars[:40, :, ADAGRAD_ACCUMULATOR] == pytest.approx(expected[1], rel=1e-3)
    assert loss == pytest.approx(expected[2], rel=1e-4)


@pytest.mark.parametrize("dimensions", [10, 100, 128])
@pytest.mark.parametrize("name", ["deepwalk", "line1", "line2", "line_joint"])
def test_negative_sampling_matches_reference(name, dimensions):
    model, rates = create_random_model(name, dimensions), OptimizerParameters(0.5, 0.03, 0.05, 0.01)
    if name == "deepwalk":
        layouts = build_walk_layout(20, 3), build_edge_sample_layout(0.8)
        samplings = [build_negative_sampling(layout, side) for layout in layouts for side in (0, 1)]
    else:
        samplings = [sampling for _, sampling in model.objectives]
    for sampling in samplings:
        pattern, parameters = sampling.pattern, model.parameters
        block = np.random.default_rng(2).integers(40, size=pattern.operands[:, 0].max() + 1)
        operands = np.c_[block[pattern.operands[:, 0]], pattern.operands[:, 1]]
        labels = pattern.labels[:, : len(pattern.pairs)].astype(float)
        expected = run_reference_step(parameters, rates, operands, pattern.pairs, *labels)
        blocks = block[None].astype(np.int32)
        loss = train_blocks(parameters, pattern, blocks, rates, allocate_scratch(pattern))
        assert_matches_reference(parameters, loss, expected)


def test_walk_positive_pairs_match_window():
    pattern = build_negative_sampling(build_walk_layout(6, 2), VERTEX).pattern
    weights = pattern.labels[0, : len(pattern.pairs)]
    positions = pattern.operands[pattern.pairs[weights > 0], 0].tolist()
    assert dict(zip(map(tuple, positions), weights[weights > 0] * 6, strict=True)) == pytest.approx(
        {(a, b): 3 - abs(a - b) for a in range(6) for b in range(6) if 0 < abs(a - b) <= 2}
    )


def test_hierarchical_softmax_matches_reference():
    model = create_random_model("deepwalk", 128, deepwalk={"objective": "hierarchical"})
    tree, pair_weights = model.tree, model.layouts["walk"].pair_weights
    walk = np.random.default_rng(3).integers(40, size=20)
    operands, terms = [(row, 0) for row in walk], []
    for position, row in enumerate(walk):
        node = 2 * row
        while (parent := tree.parent[node]) > 0:
            left = tree.children[parent // 2, 0] == node
            if (parent // 2, 1) not in operands:
                operands.append((parent // 2, 1))
            operand = operands.index((parent // 2, 1))
            for other_position in np.flatnonzero(pair_weights[position]):
                weight = float(pair_weights[position, other_position])
                terms.append((operand, other_position, weight * left, weight * (not left)))
            node = parent
    terms = np.array(terms)
    expected = run_reference_step(
        model.parameters,
        RATES,
        np.array(operands),
        terms[:, :2].astype(int),
        *terms.T[2:],
        reversed,
    )
    loss = model.train_samples(
        "walk", walk[None].astype(np.int32), WorkerState(np.ones(16, np.uint64))
    )
    assert_matches_reference(model.parameters, loss, expected)
