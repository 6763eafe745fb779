"""Multi-label vertex classification, following the protocol of the DeepWalk paper."""

from dataclasses import dataclass

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import MultiLabelBinarizer

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.vectors.published import l2_normalize

SPLIT_COUNT = 5
_MAX_LABELS = 2000
# All vectors are scaled to this norm, so that regularization affects every system equally.
_FEATURE_NORM = 3.0


@dataclass(frozen=True)
class Labels:
    ids: list[str]
    names: list[str]
    indicator_matrix: np.ndarray  # bool[vertex, label]

    @classmethod
    def from_mapping(cls, labels: dict[str, list[str]]) -> Labels:
        names = sorted({name for vertex_labels in labels.values() for name in vertex_labels})
        if not 2 <= len(names) <= _MAX_LABELS:
            raise UsageError(
                f"classification requires 2 to {_MAX_LABELS:,} distinct labels, got {len(names):,}"
            )
        binarizer = MultiLabelBinarizer(classes=names, sparse_output=True)
        truth = binarizer.fit_transform(labels.values()).astype(bool).toarray()
        return cls(list(labels), names, truth)


def compute_f1(
    vectors: np.ndarray, truth: np.ndarray, train_fraction: float
) -> tuple[float, float]:
    """Return Micro-F1 and Macro-F1 in percent, averaged over five fixed splits that each use
    `train_fraction` of the vertices for training."""
    scores = []
    for split in range(SPLIT_COUNT):
        test, predicted = predict_labels(vectors, truth, train_fraction, split)
        true_positives = (predicted & truth[test]).sum(axis=0)
        denominator = predicted.sum(axis=0) + truth[test].sum(axis=0)
        scores.append(
            (
                2 * true_positives.sum() / denominator.sum(),
                np.mean(2 * true_positives / denominator.clip(min=1)),
            )
        )
    micro, macro = 100 * np.mean(scores, axis=0)
    return float(micro), float(macro)


def predict_labels(
    vectors: np.ndarray,
    truth: np.ndarray,
    train_fraction: float,
    split: int,
    test_vectors: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Fit on one split, and return the test vertices and their predicted labels.

    A vertex with k true labels gets the k most probable labels. If `test_vectors` is given, the
    test vertices use it instead of `vectors`.
    """
    train_count = int(train_fraction * len(vectors))
    if not 2 <= train_count < len(vectors):
        raise UsageError(
            f"too few labelled vertices ({len(vectors)}) "
            f"for a training fraction of {train_fraction:.0%}"
        )
    train, test = np.split(np.random.default_rng(split).permutation(len(vectors)), [train_count])
    train_features = l2_normalize(vectors[train]) * _FEATURE_NORM
    test_features = (
        l2_normalize((vectors if test_vectors is None else test_vectors)[test]) * _FEATURE_NORM
    )
    margins = np.column_stack(
        [_compute_margins(train_features, targets, test_features) for targets in truth[train].T]
    )
    predicted = np.empty_like(truth[test])
    is_top_k = np.arange(truth.shape[1]) < truth[test].sum(axis=1)[:, None]
    np.put_along_axis(predicted, np.argsort(-margins, axis=1), is_top_k, axis=1)
    return test, predicted


def _compute_margins(
    train_features: np.ndarray, targets: np.ndarray, test_features: np.ndarray
) -> np.ndarray:
    if targets.min() == targets.max():
        return np.full(len(test_features), np.inf if targets[0] else -np.inf)
    return (
        LogisticRegression(max_iter=200)
        .fit(train_features, targets)
        .decision_function(test_features)
    )
