import pytest
import torch

from dfc import Guard
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.precision import full_precision


@pytest.mark.filterwarnings("ignore")
def test_overlapping_passes_keep_tf32_off_and_then_restore_it():
    """As two threads that score with one guard do. ONNX export fails on a setting that is left changed."""
    convolutions = torch.backends.cudnn.conv
    before = convolutions.fp32_precision
    first, second = (full_precision(torch.device("cuda")) for _ in range(2))
    with torch.enable_grad():  # restores the gradient mode, which real threads would not share
        first.__enter__()
        second.__enter__()
        first.__exit__(None, None, None)
        during = convolutions.fp32_precision
        assert not torch.backends.cudnn.allow_tf32  # raises if torch's two interfaces disagree
        second.__exit__(None, None, None)
    assert before != "ieee" and (during, convolutions.fp32_precision) == ("ieee", before)
    assert torch.backends.cudnn.allow_tf32


@pytest.fixture
def products():
    yield torch.backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("older_interface", [True, False])
def test_matrix_products_are_exact_whatever_the_process_has_set(products, older_interface):
    if older_interface:
        torch.set_float32_matmul_precision("high")
    else:
        products.fp32_precision = "tf32"
    with full_precision(torch.device("cpu")):
        assert products.fp32_precision == "ieee" and not products.allow_tf32  # raises if the two interfaces disagree
    assert products.fp32_precision == "tf32"
    assert not older_interface or torch.get_float32_matmul_precision() == "high"


@pytest.mark.slow
def test_detectors_are_fitted_and_scored_with_exact_products(program, products, monkeypatch):
    seen, distances = set(), Mahalanobis.class_distances
    monkeypatch.setattr(Mahalanobis, "class_distances", lambda *a: seen.add(products.fp32_precision) or distances(*a))
    torch.set_float32_matmul_precision("high")
    Guard.load(program.fit("--ood.every_n_epochs=1"))(program.shared / "noise")
    assert seen == {"ieee"}


@pytest.mark.slow
def test_a_guard_ignores_its_callers_autocast(program):
    def scores():
        guard = Guard.fit(program.shared / "shapes", device="cpu", **program.filter)
        return [verdict.score for verdict in guard(program.shared / "noise")]

    with torch.autocast("cpu"):
        under_autocast = scores()
    assert under_autocast == scores()
