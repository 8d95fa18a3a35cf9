"""Mends the parts of torch.distributed that count on another back end's habits."""

from __future__ import annotations

import functools
import os
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep import _core
from lockstep_backend import torch_internals

# Maps each default process group to the group that its background saves use.
_saving_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


@functools.cache
def adapt() -> None:
    torch_internals.wrap_async_save(_save_apart)
    torch_internals.wrap_all_gather_backward(_differentiate_all_gather)
    backend: Any = _core.Backend
    if not hasattr(backend, "options"):
        # An older `split_group` copies these in Python. Given None, it asks the back end itself.
        backend.options = None
    if 0 < torch.cuda.device_count() <= int(os.environ.get("LOCAL_RANK") or 0):
        dist.barrier = _on_own_gpu(dist.barrier)


def _is_ours(group: Any) -> bool:
    return dist.is_initialized() and "lockstep" in dist.get_backend(group)


def _on_own_gpu(plain: Any) -> Any:
    """accelerate names a barrier's GPU by the local rank, which is wrong if ranks share GPUs."""

    @functools.wraps(plain)
    def barrier(*arguments: Any, **options: Any) -> Any:
        if options.get("device_ids"):
            options["device_ids"] = [torch.cuda.current_device()]
        return plain(*arguments, **options)

    return barrier


def _save_apart(plain: Any) -> Any:
    """`async_save` makes its calls from a thread, between those of training.

    With "cpu:gloo,cuda:nccl" the save and the training have an order of calls each, so
    here they get a group each.
    """

    @functools.wraps(plain)
    def execute_save(*arguments: Any, process_group: Any = None, **options: Any) -> Any:
        default = dist.group.WORLD
        is_collective = not options.get("no_dist") and options.get("use_collectives", True)
        if is_collective and process_group in (None, default) and _is_ours(default):
            if default not in _saving_groups:
                _saving_groups[default] = dist.new_group()
            process_group = _saving_groups[default]
        return plain(*arguments, process_group=process_group, **options)

    return execute_save


def _differentiate_all_gather(plain: Any) -> Any:
    """The backward of `_all_gather_base` knows the back ends that can do it by their names."""

    def backward(context: Any, gradient: Tensor) -> Any:
        if not _is_ours(context.group):
            return plain(context, gradient)
        rows = len(gradient) // dist.get_world_size(context.group)
        own = gradient.new_empty(rows, *gradient.shape[1:])
        dist.reduce_scatter(own, list(gradient.split(rows)), group=context.group)
        return None, own, None

    return backward
