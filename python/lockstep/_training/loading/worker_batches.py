"""Sends a worker's small tensors through its pipe.

PyTorch passes each tensor as shared memory, for which the two processes open a connection and
authenticate. That takes far longer than copying a batch of labels or tokens.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

_MOST_BYTES = 128 << 10


def _rebuild(data: bytes, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    # The copy is aligned and resizable, as any other batch is.
    return torch.frombuffer(bytearray(data), dtype=dtype).view(shape).clone()


def _is_small_and_plain(value: object) -> bool:
    return (
        type(value) is Tensor
        and value.is_cpu
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_complex() or value.requires_grad)
        and 0 < value.nbytes <= _MOST_BYTES
        and value.is_contiguous()
    )


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if not _is_small_and_plain(value):
            return NotImplemented
        data = value.as_strided([value.numel()], [1]).view(torch.uint8).numpy().tobytes()
        return _rebuild, (data, value.dtype, tuple(value.shape))


class PackedBatch:
    """Collates the samples, and unpickles as the batch itself."""

    def __init__(self, collate: Callable[[Any], Any], samples: Any) -> None:
        self.data = bytes(_Pickler.dumps(collate(samples)))

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self.data,)
