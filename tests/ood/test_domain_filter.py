import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from dfc.errors import DfcError
from dfc.ood import Detector, neighbours
from dfc.ood.suite import Suite


class Scaled(Detector):
    def __init__(self, scale):
        super().__init__()
        self.scale = scale

    def forward(self, batch):
        return self.scale * batch.logits[:, 0].double()


def test_the_threshold_leaves_out_the_query_by_index_not_its_copies(draw):
    train = draw(200)
    train = replace(train, domain_features=train.domain_features[torch.arange(200) // 4])  # four copies of each
    suite = Suite(["df_knn", "df90_knn"], k=6)
    suite.fit(train, draw(20))
    bank = neighbours.unit(train.domain_features).double().numpy()
    distances = cdist(bank, bank, "sqeuclidean")
    np.fill_diagonal(distances, np.inf)
    sixth = np.sort(distances)[:, 5]
    for name, p in {"df_knn": 0.99, "df90_knn": 0.9}.items():
        assert suite.hyperparameters()[name]["threshold"] == pytest.approx(np.quantile(sixth, p), abs=1e-5)


@pytest.mark.parametrize("scale", [1e-6, 1, -1e6, 1e300])
def test_rejected_images_rank_first_and_both_groups_keep_their_order(scale, draw):
    suite = Suite(["pt_knn", "df_own"], custom={"own": Scaled(scale)})
    suite.fit(draw(300), draw(50))
    scores = suite.score(draw(200, shift=0.25))
    rejected = scores["pt_knn"] > suite.hyperparameters()["df_own"]["threshold"]
    assert 10 < rejected.sum() < 190
    assert scores["df_own"].argsort().tolist() == np.lexsort([scores["own"], rejected]).tolist()


def test_k_is_swept_only_on_request(draw):
    train, val, tuning = draw(400), draw(60), draw(60, shift=5)  # all K separate these, and the last of equals wins
    tuning = replace(tuning, domain_features=-val.domain_features)
    for sweep, k in {False: 50, True: 200}.items():
        suite = Suite(["pt_knn"], sweep_k=sweep)
        suite.fit(train, val, tuning)
        assert suite.hyperparameters()["pt_knn"] == {"k": k}


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere faiss is not installed")
def test_faiss_and_torch_find_the_same_neighbours(draw):
    bank, queries = neighbours.unit(draw(500).features), neighbours.unit(draw(70).features)
    by_faiss, by_torch = (s(bank, queries, 20) for s in (neighbours.search_with_faiss, neighbours.search_with_torch))
    torch.testing.assert_close(by_faiss[0], by_torch[0])
    assert (by_faiss[1] == by_torch[1]).float().mean() > 0.99


@pytest.mark.parametrize("block_rows", [7, 20, 99, 100])
def test_a_bank_searched_in_blocks_gives_scipys_neighbours(block_rows, draw, monkeypatch):
    bank, queries = draw(100).features, draw(30).features
    monkeypatch.setattr(neighbours, "_BANK_ELEMENTS", block_rows * bank.shape[1])
    cosines, rows = neighbours.nearest(bank, queries, 20)
    expected = 1 - cdist(queries, bank, "cosine")
    np.testing.assert_allclose(cosines, -np.sort(-expected)[:, :20], atol=1e-6)
    np.testing.assert_allclose(cosines, np.take_along_axis(expected, rows.numpy(), axis=1), atol=1e-6)
    within = np.sort(2 * cdist(bank, bank, "cosine"))[:, [3, 20]]
    np.testing.assert_allclose(neighbours.kth_distances_within(bank, [3, 20]).T, within, atol=1e-5)


def test_searches_that_faiss_would_pad_are_refused(draw):
    bank = neighbours.unit(draw(10).features)
    with pytest.raises(DfcError, match="11 neighbours among 10"):
        neighbours.nearest(bank, bank, 11)
    with pytest.raises(DfcError, match="not finite"):
        neighbours.nearest(bank, bank * torch.nan, 2)
