"""Every look into PyTorch's frames and private tables, for what no public call offers.

tests/python/jobs/test_torch_internals.py fails when PyTorch moves any of it. PyTorch loads this
package while it is being imported itself, so the package must not import torch.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from lockstep_backend.imports import when_imported

# Takes the function that is being replaced, and returns the replacement.
Wrap = Callable[[Any], Any]


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def arguments_of_init_process_group() -> dict[str, Any]:
    """Empty outside that call. c10d does not tell its rendezvous which back end was asked for."""
    frames = (frame for frame in _frames() if frame.f_code.co_name == "init_process_group")
    return next((dict(frame.f_locals) for frame in frames), {})


def fsdp_module(is_users_file: Callable[[str], object]) -> str:
    """The name of the module for which FSDP2 makes the present call; empty for any other call."""
    for frame in _frames():
        if frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
            return getattr(frame.f_locals.get("self"), "_module_fqn", None) or ""
        if is_users_file(frame.f_code.co_filename):
            break
    return ""


def before_fsdp_reduces(module: Any, hook: Callable[[Any, Any], None]) -> None:
    """Calls `hook(shard, whole)` for each trainable parameter that FSDP2 is about to reduce.

    FSDP2's own hooks come after the reduction. A later call replaces the hook.
    """

    def wrap(group: Any) -> None:
        def post_backward(*arguments: object) -> None:
            for each in group.fsdp_params:
                # A module that has not run yet has no whole parameters.
                whole = getattr(each, "_unsharded_param", None)
                if whole is not None and whole.requires_grad:
                    hook(each.sharded_param, whole)
            type(group).post_backward(group, *arguments)

        group.post_backward = post_backward

    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        wrap(group)


def wrap_rendezvous(wrap: Wrap) -> None:
    """For "env://" and "tcp://". c10d refuses to register a second handler for a scheme."""
    handlers = getattr(sys.modules["torch.distributed.rendezvous"], "_rendezvous_handlers", {})
    for scheme in handlers.keys() & {"env", "tcp"}:
        handlers[scheme] = wrap(handlers[scheme])


def wrap_worker_signals(wrap: Wrap) -> None:
    """For the function with which a loader's worker sets its signal handlers."""
    module: Any = sys.modules["torch.utils.data._utils.signal_handling"]
    module._set_worker_signal_handlers = wrap(module._set_worker_signal_handlers)


def wrap_async_save(wrap: Wrap) -> None:
    """For the method that starts the thread of a distributed checkpoint's `async_save`."""

    def adapt(module: Any) -> None:
        executor = module._ThreadBasedAsyncCheckpointExecutor
        executor.execute_save = wrap(executor.execute_save)

    when_imported("torch.distributed.checkpoint._async_thread_executor", adapt)


def wrap_all_gather_backward(wrap: Wrap) -> None:
    def adapt(module: Any) -> None:
        module._AllGatherBase.backward = staticmethod(wrap(module._AllGatherBase.backward))

    when_imported("torch.distributed.nn.functional", adapt)


def default_store() -> Any:
    return sys.modules["torch.distributed.distributed_c10d"]._get_default_store()


def when_cuda_starts(function: Callable[[], None]) -> None:
    sys.modules["torch.cuda"]._lazy_call(function)


def transient_buffers(module: Any) -> list[str]:
    """The names of a module's own buffers that its `state_dict` leaves out."""
    return sorted(module._non_persistent_buffers_set)
