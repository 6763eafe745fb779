import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.preprocessing import normalize

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.evaluate.classify import Labels, compute_f1

pytestmark = pytest.mark.fast


def test_f1_matches_scikit_learn():
    rng = np.random.default_rng(0)
    truth = rng.random((300, 4)) < [0.5, 0.3, 0.2, 0.1]
    vectors = truth @ rng.normal(size=(4, 8)) + 2 * rng.normal(size=(300, 8))
    features, expected = 3 * normalize(vectors), []
    for seed in range(5):
        train, test = np.split(np.random.default_rng(seed).permutation(300), [90])
        model = OneVsRestClassifier(LogisticRegression()).fit(features[train], truth[train])
        predicted = np.zeros_like(truth[test])
        for index, margins in enumerate(model.decision_function(features[test])):
            predicted[index, np.argsort(-margins)[: truth[test[index]].sum()]] = True
        expected.append([f1_score(truth[test], predicted, average=a) for a in ("micro", "macro")])
    assert compute_f1(vectors, truth, 0.3) == pytest.approx(100 * np.mean(expected, axis=0))


def test_label_shared_by_all_vertices_is_always_predicted():
    labels = Labels.from_mapping({str(index): ["all", "ab"[index % 2]] for index in range(40)})
    assert compute_f1(
        labels.indicator_matrix[:, [0, 2]].astype(float), labels.indicator_matrix, 0.5
    ) == (100, 100)


def test_rejects_too_few_labels_or_vertices():
    with pytest.raises(UsageError, match="distinct labels"):
        Labels.from_mapping({"a": ["x"], "b": ["x"]})
    with pytest.raises(UsageError, match="too few"):
        compute_f1(np.eye(4), np.eye(4, dtype=bool), 0.1)
