"""Refuses another PyTorch than the one that the core was built for, before it is loaded."""

import re

import torch

from lockstep import _built_for


def _describe(release: str, cuda: str) -> str:
    return f"PyTorch {release} " + (f"with CUDA {cuda}" if cuda else "without CUDA")


_release = re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")
_expected = _describe(_built_for.TORCH, _built_for.CUDA)
_found = _describe(_release, (torch.version.cuda or "").partition(".")[0])
if _found != _expected:
    raise ImportError(
        f"lockstep: expected {_expected}, which this package was built for, got {_found}. Install "
        "that PyTorch, or build Lockstep for this one: run `pip install --force-reinstall "
        "--no-deps --no-cache-dir` on its source."
    )
