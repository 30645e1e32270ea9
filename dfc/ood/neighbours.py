"""Exact nearest neighbours by cosine, holding neither a full distance matrix nor a normalised copy of the bank."""

import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from lightning_utilities.core.imports import RequirementCache
from torch import Tensor
from torch.nn import functional

from dfc.errors import DfcError
from dfc.ood.matmul import product

_QUERY_CHUNK = 4096
_BANK_ELEMENTS = 1 << 25  # 128 MB of the bank is normalised at a time
_SIMILARITY_ELEMENTS = 1 << 27  # 512 MB of float32 at a time in the torch search
_FAISS_GPU_MAX_K = 2048
_FAISS_GPU_GENERATIONS = (7, 8, 9)  # the compute capabilities that its wheel has kernels for; on others it may abort
_FAISS_GPU_BYTES = 1 << 28  # held outside torch's allocator by each process; faiss would take 1.5 GiB


def unit(vectors: Tensor) -> Tensor:
    """A zero vector stays zero, so it lies at distance 2 from everything."""
    return functional.normalize(vectors.float(), dim=1)


def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Cosines and bank rows, each [Q, k], best first."""
    cosines, rows = zip(*_search_in_chunks(bank, queries, k), strict=True)
    return torch.cat(cosines), torch.cat(rows)


def kth_distances(bank: Tensor, queries: Tensor, ks: Sequence[int]) -> Tensor:
    """[len(ks), Q] squared distances to the k-th neighbour; one search serves every k."""
    columns = [k - 1 for k in ks]
    return _distances([cosines[:, columns] for cosines, _ in _search_in_chunks(bank, queries, max(ks))])


def kth_distances_within(bank: Tensor, ks: Sequence[int]) -> Tensor:
    """The same for the bank's own rows, each excluded from its own neighbours by index, so copies still count."""
    columns = torch.tensor(ks, device=bank.device) - 1
    chunks, start = [], 0
    for cosines, rows in _search_in_chunks(bank, bank, max(ks) + 1):
        own_rows = torch.arange(start, start + len(rows), device=bank.device)
        passed_self = (rows == own_rows[:, None]).cumsum(dim=1)[:, columns]
        chunks.append(cosines.gather(1, columns + passed_self))
        start += len(rows)
    return _distances(chunks)


def search_with_torch(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Cosines and rows of unit vectors, by matrix products."""
    step = max(1, _SIMILARITY_ELEMENTS // len(bank))
    cosines, rows = zip(*(product(chunk, bank.T).topk(k) for chunk in queries.split(step)), strict=True)
    return torch.cat(cosines), torch.cat(rows)


def search_with_faiss(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Brute force on the bank in place; an index would hold a second copy."""
    import faiss

    bank, queries = bank.contiguous(), queries.contiguous()
    if bank.is_cuda:
        import faiss.contrib.torch_utils  # teaches knn_gpu to take CUDA tensors

        # faiss is handed torch's stream for the current device alone. On another it would race with torch.
        with torch.cuda.device(bank.device):
            return faiss.knn_gpu(
                _gpu_resources(), queries, bank, k, metric=faiss.METRIC_INNER_PRODUCT, device=bank.device.index
            )
    cosines, rows = faiss.knn(queries.numpy(), bank.numpy(), k, metric=faiss.METRIC_INNER_PRODUCT)
    return torch.from_numpy(cosines), torch.from_numpy(rows)


def _distances(cosine_chunks: list[Tensor]) -> Tensor:
    return (2 - 2 * torch.cat(cosine_chunks).T).clamp_(min=0)


def _search_in_chunks(bank: Tensor, queries: Tensor, k: int) -> Iterator[tuple[Tensor, Tensor]]:
    # faiss would pad a short or NaN result with a finite number, so both are refused here.
    if not 1 <= k <= len(bank):
        raise DfcError(f"Cannot find {k} neighbours among {len(bank)} images.")
    search = search_with_faiss if _faiss_can_search(bank.device, k) else search_with_torch
    block_rows = max(1, _BANK_ELEMENTS // bank.shape[1])
    for chunk in queries.split(_QUERY_CHUNK):
        normalised = unit(chunk)
        if not normalised.sum().isfinite():
            raise DfcError("Some features are not finite, so they have no neighbours.")
        cosines, rows = search(unit(bank[:block_rows]), normalised, min(k, block_rows))
        for start in range(block_rows, len(bank), block_rows):
            block = bank[start : start + block_rows]
            more_cosines, more_rows = search(unit(block), normalised, min(k, len(block)))
            cosines, kept = torch.cat([cosines, more_cosines], dim=1).topk(min(k, start + len(block)))
            rows = torch.cat([rows, start + more_rows], dim=1).gather(1, kept)
        yield cosines, rows


def _faiss_can_search(device: torch.device, k: int) -> bool:
    """Never on a CPU: its wheel's BLAS is slow on recent ones, and off Linux its OpenMP clashes with torch's."""
    if device.type != "cuda" or sys.platform != "linux" or k > _FAISS_GPU_MAX_K or not RequirementCache("faiss-gpu"):
        return False
    import faiss

    return faiss.get_num_gpus() > 0 and torch.cuda.get_device_capability(device)[0] in _FAISS_GPU_GENERATIONS


@cache
def _gpu_resources() -> Any:
    import faiss

    resources = faiss.StandardGpuResources()
    resources.setTempMemory(_FAISS_GPU_BYTES)
    return resources
