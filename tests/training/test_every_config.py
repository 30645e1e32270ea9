"""Every shipped dataset with every method that suits it, from an archive in the publisher's layout."""

import pytest

from dfc.data.sources.catalogue import DATASETS
from tests import publishers
from tests.support import record, table

pytestmark = pytest.mark.slow
SINGLE, MULTI = ["ce_resnet", "ce_dinov2", "supcon", "insure", "tgt", "lora"], ["erm", "erm_sma", "insure"]


@pytest.mark.parametrize(
    ("dataset", "method"), [(d, m) for d in DATASETS for m in (MULTI if d in publishers.DOMAINS else SINGLE)]
)
def test_fit_then_test(program, dataset, method):
    publishers.put_by_hand(dataset)
    flags = ["--model.backbone=test_vit"] if method in ("ce_dinov2", "lora") else []
    if dataset in publishers.DOMAINS:
        flags += [f"--data.target_domain={publishers.DOMAINS[dataset][1][-1]}", "--data.steps_per_epoch=2"]
    run = program.fit("--data.batch_size=8", *flags, dataset=dataset, method=method)
    assert (record(run)["dataset"], record(run)["method"]) == (dataset, method)
    assert len(record(run)["held_out_classes"]) == (0 if dataset in publishers.DOMAINS else 2)
    name = "accuracy" if dataset in publishers.DOMAINS else "results"
    assert table(program.test(run), name).equals(table(run, name))
