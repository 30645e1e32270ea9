"""Inference in true float32. TF32 keeps ten bits, so scores and cached features would differ by device and process.

It is NVIDIA's default for convolutions, and Lightning advises it for matrix products.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

_BACKENDS: Any = torch.backends
_SWITCHES = (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, _BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul)


class _ExactKernels:
    """The settings belong to the process, so the first thread to enter changes them and the last restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._earlier = [switch.fp32_precision for switch in _SWITCHES]
                # Torch keeps older settings beside these switches, and raises on reading one that disagrees.
                _BACKENDS.cudnn.allow_tf32 = False
                for switch in _SWITCHES:
                    switch.fp32_precision = "ieee"
                self._earlier_products = torch.get_float32_matmul_precision()
                torch.set_float32_matmul_precision("highest")
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                _BACKENDS.cudnn.allow_tf32 = self._earlier[0] == "tf32"
                torch.set_float32_matmul_precision(self._earlier_products)
                for switch, earlier in zip(_SWITCHES, self._earlier, strict=True):
                    switch.fp32_precision = earlier


_EXACT_KERNELS = _ExactKernels()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast and no TF32."""
    with _EXACT_KERNELS, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
