import numpy as np
import pytest
from sklearn import metrics

from dfc.errors import DfcError
from dfc.ood.metrics import all_metrics


@pytest.mark.parametrize(
    ("inside", "outside", "expected"),
    [
        ([1, 2, 3, 4, 4, 5, 6, 7, 8, 12], [4, 7, 9, 10, 11], [0.7, 1.0, 0.77, 0.884600, 0.511587]),
        ([0] * 10, [0] * 5, [1.0, 1.0, 0.5, 0.833333, 0.666667]),
    ],
)
def test_known_vectors(inside, outside, expected):
    assert list(all_metrics(np.array(inside), np.array(outside)).values()) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e6, 0), (1, 1e6), (1e-9, -20)])
def test_against_scikit_learn_with_ties(seed, scale, offset):
    random = np.random.default_rng(seed)
    inside, outside = (
        random.normal(mean, 1, random.integers(1, 200)).round(seed % 3) * scale + offset for mean in (0, 1)
    )
    scores, is_ood = np.concatenate([inside, outside]), np.repeat([0, 1], [len(inside), len(outside)])

    def fpr(positive, values):
        false, true, _ = metrics.roc_curve(positive, values, drop_intermediate=False)
        return false[np.argmax(true >= 0.95)]

    def area(positive, values):
        precision, recall, _ = metrics.precision_recall_curve(positive, values)
        return metrics.auc(recall, precision)

    assert all_metrics(inside, outside) == pytest.approx(
        {
            "fpr95": fpr(is_ood, scores),
            "fpr95_id_positive": fpr(1 - is_ood, -scores),
            "auroc": metrics.roc_auc_score(is_ood, scores),
            "aupr_in": area(1 - is_ood, -scores),
            "aupr_out": area(is_ood, scores),
        }
    )


@pytest.mark.parametrize("outside", [[], [np.nan], [np.inf]])
def test_scores_that_cannot_be_ranked(outside):
    with pytest.raises(DfcError, match="finite"):
        all_metrics(np.array([1.0]), np.array(outside))
