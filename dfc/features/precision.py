"""Inference in true float32. NVIDIA's default for convolutions keeps ten bits, so scores would differ by device."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


class _ExactConvolutions:
    """The setting belongs to the process, so the first thread to enter changes it and the last to leave restores it."""

    def __init__(self) -> None:
        self._convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        self._lock = threading.Lock()
        self._inside = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._earlier, self._convolutions.fp32_precision = self._convolutions.fp32_precision, "ieee"
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                self._convolutions.fp32_precision = self._earlier


_EXACT_CONVOLUTIONS = _ExactConvolutions()


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    exact = _EXACT_CONVOLUTIONS if device.type == "cuda" else nullcontext()
    with exact, torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield
