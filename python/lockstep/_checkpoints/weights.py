"""Published weights: safetensors files, and the folders of transformers and peft."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import as_model, is_shard
from lockstep._support.sharded_models import reshard
from lockstep._support.signatures import collective


@collective
def load_weights(
    path: str | os.PathLike[str],
    model: nn.Module,
    group: Group,
    *,
    ignore: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    adapter: str = "default",
) -> None:
    """Collective. Copies safetensors into a model, by name.

    `path` may also be the index of several files, or a folder from `save_pretrained`, an adapter's
    too. For a difference that is not harmless it raises on every rank, and changes nothing.

    Args:
        ignore: Names that start with one of these, in the model or in the file, are left out.
        rename: Replaces the start of names in the file: `{"bert.": "encoder."}`.
        adapter: Which of a peft model's adapters an adapter's file is for.
    """
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    _core.load_weights(path, as_model(model), group._core, locals(), "")


@collective
def save_weights(
    path: str | os.PathLike[str],
    model: nn.Module,
    group: Group,
    *,
    prefix: str = "",
    config: str | os.PathLike[str] | None = None,
    adapter_only: bool = False,
    lora_alpha: float | None = None,
    adapter: str = "default",
) -> None:
    """Collective. Writes rank 0's tensors to a ".safetensors" file, or else to a folder.

    Of a model that `fully_shard` has sharded, it gathers one tensor at a time.

    >>> lockstep.save_weights(folder / "model.safetensors", torch.nn.Linear(2, 1), world)
    >>> lockstep.load_weights(folder / "model.safetensors", torch.nn.Linear(2, 1), world)

    Args:
        prefix: Saves only the names that start with this, and without it.
        config: A file to copy beside the weights, as config.json or adapter_config.json.
        adapter_only: Saves a LoRA adapter alone, as peft does. It needs `config` or `lora_alpha`.
    """

    def gather(tensor: Any) -> Any:
        return tensor.detach().to(group.device).full_tensor() if is_shard(tensor) else tensor

    reshard(model)
    _core.save_weights(path, as_model(model, allows_shards=True), group._core, locals(), gather, "")
