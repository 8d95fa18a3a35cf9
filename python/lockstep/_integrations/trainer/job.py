"""Joins the ranks that a trainer's arguments describe, or refuses those arguments."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import transformers
from accelerate import PartialState
from accelerate.utils import parse_flag_from_env, recursively_apply
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._comm.world import World, current_world
from lockstep._support.errors import raise_locally

# For each default process group of another back end, the same ranks on Lockstep's.
_stand_ins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def refuse_sharding(args: Any, model: object, stock_class: str) -> None:
    layout = args.parallelism_config
    parameters = model.parameters() if isinstance(model, nn.Module) else ()
    choices = {
        "FSDP": args.fsdp or parse_flag_from_env("ACCELERATE_USE_FSDP"),
        "DeepSpeed": args.deepspeed or parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"),
        "tensor, context or sharded parallelism": (
            (layout is not None and layout.total_size > layout.dp_replicate_size)
            or any(isinstance(parameter, DTensor) for parameter in parameters)
        ),
    }
    for name in filter(choices.get, choices):
        raise_locally(
            "Trainer",
            f"expected a whole model on each rank, got {name}. Turn that off, or use the stock "
            f"{stock_class} on Lockstep's back end: call "
            'torch.distributed.init_process_group("lockstep") before you make its arguments.',
        )


def refuse_gpus_of_one_process(args: Any) -> None:
    if args.n_gpu > 1:
        raise_locally(
            "Trainer",
            f"expected one GPU for each process, got {args.n_gpu} in this one, where transformers "
            f"would use nn.DataParallel. Start the script with `lockstep run -n {args.n_gpu} "
            "python SCRIPT`, or choose one GPU with CUDA_VISIBLE_DEVICES=0.",
        )


def join(args: Any) -> World:
    """Collective. The program's `World`, or else a new one on the device that `args` chose."""
    has_timeout = args.ddp_timeout != transformers.TrainingArguments.ddp_timeout
    world = current_world(
        share_gpus=True,
        gpu=args.device.index if args.device.type == "cuda" else None,
        timeout=args.ddp_timeout if has_timeout and "LOCKSTEP_TIMEOUT" not in os.environ else None,
    )
    if world.size != args.world_size and args.device.type == "cpu":
        # transformers takes a rank without a GPU for a lone process, unless `use_cpu` is set.
        if not dist.is_initialized():
            dist.init_process_group("lockstep")
        args.use_cpu = True
        args._setup_devices = type(args)._setup_devices.func(args)
    if args.device.type == "cpu":
        # accelerate says "cpu:0", to which transformers 5.15 fails to load a checkpoint. A move
        # there also copies each tensor, so an offloaded weight would leave the shared store.
        args._setup_devices = PartialState().device = torch.device("cpu")
    if world.size != args.world_size:
        raise_locally(
            "Trainer",
            f"expected transformers to use the job's {world.size} ranks, got {args.world_size}. "
            "Start the script with `lockstep run`, torchrun or `accelerate launch`.",
        )
    return world


@contextlib.contextmanager
def on_our_back_end() -> Iterator[None]:
    """Collective. Has the calls that transformers makes itself go through Lockstep's checks.

    `TrainingArguments` has made a process group before any trainer exists. A call on NCCL's could
    hang without a word, and would take the memory of a second communicator.
    """
    theirs = dist.group.WORLD
    if not _stand_in_for_default_group():
        yield
        return
    try:
        yield
    finally:
        dist.group.WORLD = theirs


def leave_nccl_on_shared_gpus() -> None:
    """Collective. NCCL refuses ranks on one GPU, and TRL makes calls outside our hooks too."""
    if 0 < torch.cuda.device_count() < int(os.environ.get("LOCAL_WORLD_SIZE") or 1):
        _stand_in_for_default_group()


def _stand_in_for_default_group() -> bool:
    """Collective. False if there is no default process group, or if it is Lockstep's already."""
    theirs = dist.group.WORLD
    if theirs is None or "lockstep" in dist.get_backend():
        return False
    if theirs not in _stand_ins:
        _stand_ins[theirs] = dist.new_group(backend="lockstep")
    dist.group.WORLD = _stand_ins[theirs]
    return True


def gather_real_rows(group: Group, value: Any) -> Any:
    """Collective. Stands for `Accelerator.gather`, whose ranks would need equally many rows."""

    def gather(tensor: Tensor) -> Tensor:
        rows = torch.atleast_1d(tensor.detach())
        return torch.cat(group.all_gather_ragged(rows[:0] if _core.is_filler() else rows))

    return recursively_apply(gather, value, error_on_other_type=True)
