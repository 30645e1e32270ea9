"""Large matrix products near the core's peak, whoever made the core.

Torch multiplies with MKL, which picks its best kernels on Intel's cores alone. oneDNN, which torch also carries, and
NumPy's OpenBLAS pick theirs by instruction set. With AVX2 alone MKL is the faster, on AMD's cores too.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEWEST_ROWS, _FEWEST_WEIGHTS = 16, 1 << 15  # smaller products do not repay a kernel that is built for their shape


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, for two matrices."""
    return _by_onednn(left, right.T, None) if _suits_onednn(left, right) else left @ right


def gram(rows: Tensor) -> Tensor:
    """`rows.T @ rows`. NumPy computes one triangle, which is half the work."""
    if rows.device.type != "cpu":
        return rows.T @ rows
    values = rows.detach().numpy()
    return torch.from_numpy(values.T @ values)


class FrozenLinear(nn.Linear):
    """A linear layer with the same state, which multiplies as `product` does."""

    def forward(self, input: Tensor) -> Tensor:
        multiply = _by_onednn if _suits_onednn(input, self.weight) else functional.linear
        return multiply(input, self.weight, self.bias)


def use_fast_products(network: nn.Module) -> None:
    """Make every plain linear layer a `FrozenLinear`."""
    for layer in network.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = FrozenLinear


def _suits_onednn(rows: Tensor, weights: Tensor) -> bool:
    if not _HAS_ONEDNN or torch.compiler.is_exporting() or torch.is_autocast_enabled("cpu"):
        return False
    if torch.is_grad_enabled() and (rows.requires_grad or weights.requires_grad):
        return False
    is_float32_on_cpu = all(part.device.type == "cpu" and part.dtype == torch.float32 for part in (rows, weights))
    return is_float32_on_cpu and rows.shape[:-1].numel() >= _FEWEST_ROWS and weights.numel() >= _FEWEST_WEIGHTS


def _by_onednn(rows: Tensor, weights: Tensor, bias: Tensor | None) -> Tensor:
    # What torch.compile calls. The public way, through `to_mkldnn`, copies both ways and is a tenth slower.
    return torch.ops.mkldnn._linear_pointwise(rows, weights.contiguous(), bias, "none", [], "")
