"""Makes "cuda" mean this rank's GPU, from the import of Lockstep on.

A script for one GPU moves its model there before it calls `prepare`. Every rank would otherwise put
a copy on the first GPU, and keep a context there.
"""

import os

import torch

from lockstep._comm import jobs
from lockstep_backend import torch_internals


def _choose() -> None:
    # A job has chosen its GPU already.
    if not jobs.of_worlds and not torch.distributed.is_initialized():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


if os.environ.get("LOCAL_RANK", "").isdigit() and not torch.cuda.is_initialized():
    torch_internals.when_cuda_starts(_choose)
