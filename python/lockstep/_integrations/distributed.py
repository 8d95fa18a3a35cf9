"""Mends the parts of torch.distributed that count on another back end's habits."""

# ruff: noqa: ANN401

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from lockstep._support.imports import when_imported

# For each default process group, the one that its saves in the background use.
_saving_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@functools.cache
def adapt() -> None:
    when_imported("torch.distributed.checkpoint._async_thread_executor", _save_apart)
    when_imported("torch.distributed.nn.functional", _differentiate_all_gather)


def _is_ours(group: Any) -> bool:
    return dist.is_initialized() and "lockstep" in dist.get_backend(group)


def _save_apart(module: Any) -> None:
    """`async_save` makes its calls from a thread, between those of training.

    With "cpu:gloo,cuda:nccl" the two have a sequence each, and here they get a group each.
    """
    executor = module._ThreadBasedAsyncCheckpointExecutor
    plain = executor.execute_save

    @functools.wraps(plain)
    def execute_save(*arguments: Any, process_group: Any = None, **options: Any) -> Any:
        default = dist.group.WORLD
        is_collective = not options.get("no_dist") and options.get("use_collectives", True)
        if is_collective and process_group in (None, default) and _is_ours(default):
            if default not in _saving_groups:
                _saving_groups[default] = dist.new_group()
            process_group = _saving_groups[default]
        return plain(*arguments, process_group=process_group, **options)

    executor.execute_save = execute_save


def _differentiate_all_gather(module: Any) -> None:
    """The backward of `_all_gather_base` knows the back ends that can do it by their names."""
    plain = module._AllGatherBase.backward

    def backward(context: Any, gradient: Tensor) -> Any:
        if not _is_ours(context.group):
            return plain(context, gradient)
        rows = len(gradient) // dist.get_world_size(context.group)
        own = gradient.new_empty(rows, *gradient.shape[1:])
        dist.reduce_scatter(own, list(gradient.split(rows)), group=context.group)
        return None, own, None

    module._AllGatherBase.backward = staticmethod(backward)
