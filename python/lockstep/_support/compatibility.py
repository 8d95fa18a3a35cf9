"""Refuses another PyTorch than the one that the core was built for, before it is loaded."""

import re
import sys

import torch

from lockstep import _built_for


def _describe(release: str, cuda: str) -> str:
    return f"PyTorch {release} " + (f"with CUDA {cuda}" if cuda else "without CUDA")


_release = re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")
_expected = _describe(_built_for.TORCH, _built_for.CUDA)
_cuda = (torch.version.cuda or "").partition(".")[0]
_found = _describe(_release, _cuda)
if _found != _expected:
    _build = f"torch{_release}.{f'cu{_cuda}' if _cuda else 'cpu'}"
    _wheel = f"lockstep_torch-{_built_for.VERSION}+{_build}-cp3{sys.version_info.minor}"
    raise ImportError(
        f"lockstep: expected {_expected}, which this package was built for, got {_found}. Install "
        f"that PyTorch, or the wheel {_wheel}. Or build Lockstep for this PyTorch: run "
        "`pip install --force-reinstall --no-deps --no-cache-dir` on its source."
    )
