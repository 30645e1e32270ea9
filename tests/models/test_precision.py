import pytest
import torch

from dfc.features.precision import full_precision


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
        second.__exit__(None, None, None)
    assert before != "ieee" and (during, convolutions.fp32_precision) == ("ieee", before)
