"""How many images are accepted, how many of those are wrong, and the verdict `unsure`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import confusion_matrix

from dfc import DfcError, Guard
from dfc.guard.accepting import Acceptance
from dfc.guard.results import EvaluationResult
from tests.support import blobs, dfc, write_classes


def judged(confidences, is_right):
    count = len(confidences)
    zeros, is_right = torch.zeros(count, dtype=torch.long), torch.as_tensor(is_right)
    columns = zeros, zeros == 0, is_right, zeros == 1, torch.ones(count), torch.arange(count)
    return EvaluationResult(["a", "b"], *columns, labels=(~is_right).long(), confidences=torch.as_tensor(confidences))


def test_the_tables_are_what_the_verdicts_add_up_to():
    random = np.random.default_rng(0)
    guard = Guard.fit_features(*blobs(random, [150] * 3, 2.5))
    rows, labels = blobs(random, [200, 200, 200, 40], 2.5)
    about = guard.evaluate(rows, labels).attrs
    assert about["summary"].startswith("Accepted: ")
    for row in about["accepted"][:10:3]:
        verdicts = pd.DataFrame(guard(rows, min_confidence=row["min_confidence"]))
        is_wrong = (verdicts["label"] != labels.astype(str))[verdicts["verdict"] == "known"]
        assert (row["accepted_images"], row["wrong_images"]) == (len(is_wrong), is_wrong.sum())
        interval = stats.binomtest(int(is_wrong.sum()), len(is_wrong)).proportion_ci()
        assert (row["wrong_low"], row["wrong_high"]) == pytest.approx(100 * np.array(interval), rel=0.02)
    plain = pd.DataFrame(guard(rows))
    assert list(plain["verdict"]) == list(verdicts["verdict"].replace("unsure", "known")) != list(verdicts["verdict"])
    counted = (labels < 3) | (plain["verdict"] == "known")
    matrix = confusion_matrix(labels[counted], plain["label"].astype(int)[counted])
    pairs = {(int(row["class"]), int(row["label"])): row["images"] for row in about["confusion"]}
    assert pairs == {(one, other): n for (one, other), n in np.ndenumerate(matrix) if n and one != other}
    assert list(pairs.values()) == sorted(pairs.values(), reverse=True)


@pytest.mark.slow
@pytest.mark.parametrize("count", [150, 3000])
def test_a_named_threshold_seldom_breaks_the_limit(count):
    """Confidences are uniform and true, so above t a share (1 − t) / 2 is wrong: a limit of 10% needs t ≥ 0.8."""
    random, named = np.random.default_rng(0), []
    for _ in range(25):
        confidences = random.uniform(0.5, 1, count)
        named.append(Acceptance.of(judged(confidences, random.random(count) < confidences), 0.05, 0.1).min_confidence)
    thresholds = [threshold for threshold in named if threshold is not None]
    assert sum(threshold < 0.8 for threshold in thresholds) <= 1
    assert count < 3000 or (len(thresholds) == 25 and np.median(thresholds) <= 0.85)


def test_too_few_scenes_are_counted_and_a_hopeless_limit_is_called_that():
    def answer(count, is_right=True):
        return Acceptance.of(judged(np.full(count, 0.96), np.resize(is_right, count)), 0.05, 0.01)

    assert answer(299).min_confidence == 0 and answer(298).min_confidence is None
    assert 199 <= answer(100).more_scenes <= 215 and "more labelled scenes" in answer(100).lines()[1]
    assert "No threshold" in answer(500, [True] * 9 + [False]).lines()[1]


@pytest.mark.slow
def test_the_command_writes_both_tables_and_scores_with_the_threshold(program, refused, capsys):
    Guard.fit(write_classes("known", each=70), **program.filter).save("guard")
    write_classes("labelled", classes=4, each=30, seed=1)
    dfc("guard", "evaluate", "guard", "labelled", "--max-error=0.05")
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first.startswith("Accepted: ") and "no threshold is needed" in second
    assert pd.read_csv("guard_evaluation/accepted.csv")["images"].eq(120).all()
    assert pd.read_csv("guard_evaluation/confusion.csv").empty
    dfc("guard", "evaluate", "guard")
    assert not Path("guard_evaluation/accepted.csv").exists()

    dfc("guard", "score", "guard", "labelled/class0", "labelled/class1", "--min-confidence=1", "--html")
    said = capsys.readouterr().out
    assert " unsure." in said and "no more than chance" in said and "Unsure: " in Path("verdicts.html").read_text()
    assert "known" not in set(pd.read_csv("verdicts.csv")["verdict"])
    assert "needs labelled images" in refused("guard", "evaluate", "guard", "--max-error=0.01")
    assert "between 0 and 1" in refused("guard", "evaluate", "guard", "labelled", "--max-error=1")
    assert "between 0 and 1" in refused("guard", "score", "guard", "labelled", "--min-confidence=90")


def test_a_domain_filter_has_no_confidence():
    rows = np.random.default_rng(0).normal(size=(120, 8))
    with pytest.raises(DfcError, match="no confidence"):
        Guard.fit_features(rows)(rows, min_confidence=0.9)
