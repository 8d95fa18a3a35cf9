"""scikit-build-core, told of the user's PyTorch, and of the headers that this needs."""

import sys
from pathlib import Path

from scikit_build_core import build

from target_torch import find_torch

Settings = dict[str, str | list[str]] | None

build_sdist = build.build_sdist
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    requires: list[str] = build.get_requires_for_build_wheel(config_settings)
    torch = find_torch()
    if torch is None:
        # Not through cuda-toolkit: PyTorch pins that, and pip may then pick an old PyTorch to keep
        # the newest toolkit.
        return [*requires, "torch>=2.10", "nvidia-cuda-cccl", "nvidia-cuda-crt"]
    if torch.cuda is None:
        return requires
    # Before CUDA 13, the crt headers came with the compiler.
    extras = "cccl,nvcc" if torch.cuda.startswith("12.") else "cccl,crt"
    return [*requires, f"cuda-toolkit[{extras}]=={torch.cuda}.*"]


def build_wheel(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    torch = find_torch()
    if torch is None:
        raise SystemExit("Expected PyTorch, got none. Install it, or build with pip's isolation.")
    if torch.cuda is None or (torch.folder.parent / "nvidia").exists():
        headers = ";".join(folder for folder in sys.path if Path(folder, "nvidia").exists())
        defines = {"LOCKSTEP_TORCH_WHEEL": str(torch.folder), "LOCKSTEP_CUDA_WHEELS": headers}
    else:  # It was built against a CUDA Toolkit.
        defines = {"Torch_DIR": str(torch.folder / "share/cmake/Torch")}
    settings = {f"cmake.define.{name}": value for name, value in defines.items()}
    name: str = build.build_wheel(
        wheel_directory, settings | (config_settings or {}), metadata_directory
    )
    return name
