"""The scoring function: a one-hidden-layer network on a candidate's features, plus the dot product
of its unit vector with a query vector. Vectors are not inputs of the hidden layer, so a
nearest-neighbour index can retrieve the candidates with a large dot product.
"""

from typing import NamedTuple

import numpy as np

from ripplewalk.engine.ranker.activity import COUNTER_COUNT
from ripplewalk.engine.ranker.features import CONSTANT, CONTEXT_SIZE, FEATURE_COUNT, HISTORY_LENGTH
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.simd import allocate_stack_array

HIDDEN_SIZE = 32
# The query vector is a weighted sum of four directions: the source's vector and three
# exponentially weighted means of its history. These are the decay factors per history position.
HISTORY_DECAYS = np.array([0.4, 0.8, 1.0], np.float32)
DIRECTION_COUNT = 1 + len(HISTORY_DECAYS)
_MIXED_DIRECTIONS = (0, 2)  # directions that are also multiplied by a learned matrix
_MAX_MIXED_DIMENSIONS = (
    128  # only this many leading dimensions are mixed, to bound the matrices' cost
)

_OUTPUT_OFFSET = FEATURE_COUNT * HIDDEN_SIZE
_DIRECT_OFFSET = _OUTPUT_OFFSET + HIDDEN_SIZE
_GATES_OFFSET = _DIRECT_OFFSET + FEATURE_COUNT
PARAMETER_COUNT = _GATES_OFFSET + DIRECTION_COUNT * CONTEXT_SIZE

# The FULL network scores queries for a vertex of the daemon's graph. The LIGHT network uses no
# path features or mixing matrices, so it serves anonymous visitors and read replicas.
FULL, LIGHT = range(2)
CURRENT, ACCUMULATOR, AVERAGE = range(
    3
)  # queries use the running average, which has lower variance

_LEARNING_RATE, _ACCUMULATOR_DECAY, _MIN_AVERAGING_RATE = (
    np.float32(0.05),
    np.float32(0.9999),
    0.004,
)
_GATE_RATE = np.float32(0.15)  # gates need larger weights, as cosines vary less than features
_MIXING_RATE, _MIXING_DECAY = np.float32(0.021), np.float32(0.9999)


class Layers(NamedTuple):
    """Per-layer views of one flat parameter array."""

    hidden: np.ndarray  # [FEATURES * HIDDEN]
    output: np.ndarray  # [HIDDEN]
    direct: np.ndarray  # [FEATURES]
    gates: np.ndarray  # [DIRECTIONS * CONTEXT]: each direction's weight is linear in the context


@inlined
def _split_layers(flat_parameters: np.ndarray) -> Layers:
    return Layers(
        flat_parameters[:_OUTPUT_OFFSET],
        flat_parameters[_OUTPUT_OFFSET:_DIRECT_OFFSET],
        flat_parameters[_DIRECT_OFFSET:_GATES_OFFSET],
        flat_parameters[_GATES_OFFSET:],
    )


def get_named_layers(flat_parameters: np.ndarray) -> dict[str, np.ndarray]:
    """Return the layers by name, with 2-D weights as matrices, for use outside kernels."""
    layers = _split_layers.py_func(flat_parameters)
    matrices = {
        "hidden": layers.hidden.reshape(-1, HIDDEN_SIZE),
        "gates": layers.gates.reshape(-1, CONTEXT_SIZE),
    }
    return layers._asdict() | matrices


def initialize_parameters(rng: np.random.Generator) -> np.ndarray:
    """Return initial parameters, indexed [FULL or LIGHT, CURRENT or SQUARES or AVERAGE, parameter].

    The initial score is popularity plus cosine similarities. No vectors exist to train the gates
    on during a backlog, so the first queries after one use the initial gate values.
    """
    initial = np.zeros(PARAMETER_COUNT, np.float32)
    layers = get_named_layers(initial)
    layers["hidden"][:] = rng.normal(0, 0.2, (FEATURE_COUNT, HIDDEN_SIZE))
    layers["output"][:] = rng.normal(0, 0.1, HIDDEN_SIZE)
    layers["direct"][:COUNTER_COUNT] = 0.3, 0.6, 0.6, 0.4, 0.3, 0.2, 0.2, 0.2
    layers["gates"][:, CONSTANT] = 2.0, 0.6, 0.9, 0.6
    layers["gates"][:, HISTORY_LENGTH] = -1.4, 0, 0, 0.9
    return np.array([[initial, np.zeros_like(initial), initial]] * 2)


def create_mixing_matrices(dimensions: int) -> np.ndarray:
    width = min(dimensions, _MAX_MIXED_DIMENSIONS)
    return np.zeros((len(_MIXED_DIRECTIONS), width, width), np.float32)


@inlined
def compute_dot_product(left: np.ndarray, right: np.ndarray) -> np.float32:
    total = np.float32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total


@inlined
def add_scaled_vector(destination: np.ndarray, scale: float, values: np.ndarray) -> None:
    for index in range(len(values)):
        destination[index] += np.float32(scale) * values[index]


@inlined
def fill_zeros(values: np.ndarray) -> None:
    for index in range(len(values)):
        values[index] = 0


@kernel
def compute_directions(
    vectors: np.ndarray, source_index: int, history: np.ndarray, out: np.ndarray
) -> None:
    """Write the query directions to `out`. `source_index` and `history` index the unit `vectors`;
    `source_index` is negative for an anonymous visitor."""
    fill_zeros(out[0])
    if source_index >= 0:
        add_scaled_vector(out[0], 1, vectors[source_index])
    for decay_index, decay in enumerate(HISTORY_DECAYS):
        mean, weight = out[1 + decay_index], np.float32(1)
        fill_zeros(mean)
        for history_index in history:
            add_scaled_vector(mean, weight, vectors[history_index])
            weight *= decay
        scale = np.float32(1 / np.sqrt(compute_dot_product(mean, mean) + 1e-12))
        for index in range(len(mean)):
            mean[index] *= scale


@kernel
def compute_query_vector(
    flat_parameters: np.ndarray,
    mixing: np.ndarray,
    context: np.ndarray,
    directions: np.ndarray,
    out: np.ndarray,
) -> None:
    gates = _split_layers(flat_parameters).gates
    fill_zeros(out)
    for direction in range(DIRECTION_COUNT):
        add_scaled_vector(
            out,
            compute_dot_product(context, gates[direction * CONTEXT_SIZE :]),
            directions[direction],
        )
    for direction in range(len(mixing)):
        for index in range(mixing.shape[1]):
            add_scaled_vector(
                out, directions[_MIXED_DIRECTIONS[direction], index], mixing[direction, index]
            )


@inlined
def _compute_hidden_layer(layers: Layers, features: np.ndarray, hidden: np.ndarray) -> None:
    fill_zeros(hidden)
    for feature in range(FEATURE_COUNT):
        value, weights = features[feature], layers.hidden[feature * HIDDEN_SIZE :]
        for unit in range(HIDDEN_SIZE):
            hidden[unit] += value * weights[unit]
    for unit in range(HIDDEN_SIZE):
        hidden[unit] = max(hidden[unit], np.float32(0))


@kernel
def run_forward_pass(flat_parameters: np.ndarray, features: np.ndarray, out: np.ndarray) -> None:
    """Write the vector-independent term of each candidate's score to `out`."""
    layers, hidden = _split_layers(flat_parameters), allocate_stack_array(HIDDEN_SIZE, np.float32)
    for index in range(len(out)):
        _compute_hidden_layer(layers, features[index], hidden)
        out[index] = compute_dot_product(hidden, layers.output) + compute_dot_product(
            features[index], layers.direct
        )


@routine
def update_parameters(
    parameters: np.ndarray,
    features: np.ndarray,
    errors: np.ndarray,
    directions: np.ndarray,
    query_gradient: np.ndarray,
    step_count: int,
) -> None:
    """Take an AdaGrad step on one network. `errors` is the loss gradient with respect to each
    candidate's score, and `query_gradient` is that with respect to the query vector."""
    gradient = allocate_stack_array(PARAMETER_COUNT, np.float32)
    hidden = allocate_stack_array(HIDDEN_SIZE, np.float32)
    fill_zeros(gradient)
    current, accumulator, average = (
        parameters[CURRENT],
        parameters[ACCUMULATOR],
        parameters[AVERAGE],
    )
    layers, layer_gradients = _split_layers(current), _split_layers(gradient)
    for index, error in enumerate(errors):
        _compute_hidden_layer(layers, features[index], hidden)
        add_scaled_vector(layer_gradients.output, error, hidden)
        add_scaled_vector(layer_gradients.direct, error, features[index])
        for unit in range(HIDDEN_SIZE):
            hidden[unit] = error * layers.output[unit] * np.float32(hidden[unit] > 0)
        for component in range(FEATURE_COUNT):
            add_scaled_vector(
                layer_gradients.hidden[component * HIDDEN_SIZE :],
                features[index, component],
                hidden,
            )
    context = features[0, FEATURE_COUNT - CONTEXT_SIZE :]
    for component in range(DIRECTION_COUNT):
        add_scaled_vector(
            layer_gradients.gates[component * CONTEXT_SIZE :],
            compute_dot_product(query_gradient, directions[component]),
            context,
        )
    averaging_rate = np.float32(max(_MIN_AVERAGING_RATE, 4 / (step_count + 4)))
    for index in range(PARAMETER_COUNT):
        derivative = gradient[index]
        accumulator[index] = (
            accumulator[index] * _ACCUMULATOR_DECAY + derivative * derivative + np.float32(1e-12)
        )
        rate = _GATE_RATE if index >= _GATES_OFFSET else _LEARNING_RATE
        current[index] -= rate * derivative / np.sqrt(accumulator[index] + np.float32(0.1))
        average[index] += averaging_rate * (current[index] - average[index])


@routine
def update_mixing_matrices(
    mixing: np.ndarray, directions: np.ndarray, query_gradient: np.ndarray
) -> None:
    """Take an SGD step on `mixing`, with weight decay because the vectors' coordinates drift."""
    for matrix_index in range(len(mixing)):
        for index in range(mixing.shape[1]):
            step, row = (
                _MIXING_RATE * directions[_MIXED_DIRECTIONS[matrix_index], index],
                mixing[matrix_index, index],
            )
            for column in range(len(row)):
                row[column] = row[column] * _MIXING_DECAY - step * query_gradient[column]
