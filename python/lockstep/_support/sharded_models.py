"""Recognises the models that FSDP2 has sharded."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor, nn

from lockstep._support.arguments import is_shard


def sharded_modules(model: object) -> list[Any]:
    """The modules to which `fully_shard` was applied."""
    marker = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
    if marker is None or not isinstance(model, nn.Module):
        return []
    return [module for module in model.modules() if isinstance(module, marker)]


def reshard(model: object) -> None:
    """After a forward pass without a backward, the root still shows whole parameters."""
    for module in sharded_modules(model):
        module.reshard()


def local_part(tensor: Any) -> Tensor:
    """This rank's shard, in place; or all of a plain tensor."""
    part: Tensor = tensor.detach().to_local() if is_shard(tensor) else tensor
    return part
