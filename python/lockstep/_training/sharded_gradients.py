"""Makes FSDP2's gradients those of the global batch.

Note [Sharded models]
FSDP2 reduces each block's gradients during backward, so the core's buckets never see them. The core
still scales each pass's loss, and FSDP2 is set to sum, not to average. A hook before each reduction
does what the core's reducer does for a gradient: a filler's becomes zeros. The hook also gives
zeros to each parameter that this rank did not use, so all ranks reduce the same parameters. When
the step ends, a parameter that no rank used loses those zeros again, as in one process.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import is_shard
from lockstep._support.errors import ArgumentError, raise_locally
from lockstep._support.sharded_models import local_part, reshard, sharded_modules
from lockstep_backend import torch_internals


class ShardedGradients:
    """The gradients of a model's shards, through the steps of one `DataParallel`."""

    def __init__(self, model: nn.Module, group: Group) -> None:
        reshard(model)
        self._group = group
        self._modules = sharded_modules(model)
        self._parameters = list(model.parameters())
        self.shards: list[Any] = [each for each in self._parameters if is_shard(each)]
        self._places = {id(shard): place for place, shard in enumerate(self.shards)}
        self._used = [False] * len(self.shards)
        # The gradients from before the open step; None between steps.
        self._carried: list[Tensor | None] | None = None
        for name, parameter in model.named_parameters():
            if is_shard(parameter):
                _require_over_all_ranks(name, parameter, group)

    def replicated(self) -> list[Tensor]:
        """The parameters that FSDP2 ignores, after a tensor that tells the core the device."""
        plain = [each for each in self._parameters if not is_shard(each)]
        return [torch.zeros(1, device=self._group.device), *plain]

    def attach(self, core: _core.DataParallel) -> None:
        self._core = core
        hook = functools.partial(_before_reduction, weakref.ref(self))
        for module in self._modules:
            module.set_gradient_divide_factor(1)
            module.set_force_sum_reduction_for_comms(True)
            torch_internals.before_fsdp_reduces(module, hook)

    @contextlib.contextmanager
    def running(self, is_last: bool) -> Iterator[None]:
        """Collective. Around one pass."""
        if self._carried is None:
            self._carried = [shard.grad for shard in self.shards]
            self._used = [False] * len(self.shards)
            for shard in self.shards:
                shard.grad = None
        for module in self._modules:
            # A gradient that FSDP2 kept for a later pass would be adjusted twice.
            module.set_requires_gradient_sync(True, recurse=False)
        try:
            yield
        except BaseException:
            self._end_step(has_failed=True)
            raise
        if is_last:
            self._end_step(has_failed=False)

    def adjust(self, shard: Tensor, whole: Tensor) -> None:
        """Before FSDP2 reduces the gradient of `whole` into that of `shard`."""
        if (scale := self._core.pass_scale()) is None:
            raise_locally(
                "backward",
                "expected parallel.backward(loss), which weighs the ranks, got a plain backward() "
                "through a sharded model. Write that in place of loss.backward().",
            )
        factor, is_weightless = scale
        if whole.grad is None or is_weightless is True:
            whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))
            return
        self._used[self._places[id(shard)]] = True
        if is_weightless is not False:
            whole.grad.masked_fill_(is_weightless, 0)
        if factor != 1:
            whole.grad.mul_(factor)

    @torch.no_grad()
    def _end_step(self, *, has_failed: bool) -> None:
        """Collective, unless the step has failed, which leaves the gradients as they were."""
        carried, self._carried = self._carried or [], None
        factor = 0 if has_failed else self._core.final_factor()
        used = torch.tensor(self._used, device="cpu") & (factor != 0)
        if not has_failed:
            self._group.all_reduce(used, "max", label="the parameters that were used")
        for shard, is_used, earlier in zip(self.shards, used.tolist(), carried, strict=True):
            if not is_used or shard.grad is None:
                shard.grad = earlier
                continue
            if factor != 1:
                local_part(shard.grad).mul_(factor)
            if earlier is not None:
                local_part(shard.grad).add_(local_part(earlier))

    @torch.no_grad()
    def clip_grad_norm(self, max_norm: float, label: str) -> Tensor:
        """Collective. Refuses what the core's function of this name refuses."""
        if not max_norm >= 0:
            raise ArgumentError("expected a limit of 0 or more. Correct it.")
        if self._carried is not None:
            raise ArgumentError("the step is still open. Call backward() first.")
        gradients: list[Any] = [each.grad for each in self._parameters if each.grad is not None]
        square = torch.zeros((), dtype=torch.float64, device=self._group.device)
        for gradient in gradients:
            # The number of ranks that hold each element.
            copies = self._group.size
            if is_shard(gradient):
                copies = gradient.device_mesh.size(0) if gradient.device_mesh.ndim == 2 else 1
            part = local_part(gradient)
            precision = torch.promote_types(part.dtype, torch.float32)
            square += torch.linalg.vector_norm(part, dtype=precision).square() / copies
        # The ranks compare labels, and so their limits.
        label = f"clip_grad_norm({float(max_norm)}) {label}".rstrip()
        norm = self._group.all_reduce(square, label=label).sqrt()
        factor = (max_norm / (norm + 1e-6)).clamp(max=1)
        for part in map(local_part, gradients):
            part.mul_(factor.to(part.device))
        return norm


def _before_reduction(owner: weakref.ref[ShardedGradients], shard: Tensor, whole: Tensor) -> None:
    if (gradients := owner()) is None:
        raise_locally(
            "backward",
            "expected the DataParallel that set this sharded model to sum its gradients, but that "
            "is gone. Keep it, and call its backward.",
        )
    gradients.adjust(shard, whole)


def _require_over_all_ranks(name: str, shard: Any, group: Group) -> None:
    mesh = shard.device_mesh
    replicates = all(each.is_replicate() for each in shard.placements[:-1])
    if mesh.size() != group.size or mesh.ndim > 2 or not replicates:
        raise ArgumentError(
            f"expected each parameter to be sharded by fully_shard alone, over the {group.size} "
            f"ranks, got '{name}' as {shard.placements} over {mesh.size()}. Call fully_shard with "
            "its default mesh, and without tensor parallelism."
        )
