"""The gradient of the global batch, on every rank."""

from __future__ import annotations

import contextlib
import numbers
import weakref
from dataclasses import dataclass
from enum import StrEnum

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import Model, as_model
from lockstep._support.errors import ArgumentError, raise_locally, type_name
from lockstep._support.live_objects import instances_of
from lockstep._support.sharded_models import sharded_modules
from lockstep._support.signatures import collective, require_types
from lockstep._training import ownership
from lockstep._training.fillers import Watch, count_sampler_pass, sampler_loops
from lockstep._training.sharded_gradients import ShardedGradients

Weight = float | Tensor | None
_NOTHING = contextlib.nullcontext()


@dataclass(frozen=True)
class LossScaling:
    """Keeps half-precision gradients from underflowing, in place of a `GradScaler`.

    The scale halves after a step that overflows, and doubles after a run of steps that do not.
    """

    initial_scale: float = 65536
    growth_interval: int = 2000


class Buffers(StrEnum):
    """What becomes of a model's buffers, which each rank's forward passes may change."""

    checked = "checked"
    """Each rank keeps its own, with one warning if they come to differ."""
    local = "local"
    """Each rank keeps its own, without a warning."""
    broadcast = "broadcast"
    """Each step ends by giving all ranks those of rank 0."""
    average = "average"
    """It gives them the mean, by the ranks' weights; of integers, rank 0's."""


@dataclass(frozen=True)
class StepResult:
    """The result of a step. It is the same on every rank."""

    total_weight: float
    """The sum of the weights of all passes on all ranks. NaN if on the GPU, or not given."""
    overflowed: bool
    """With loss scaling: a gradient was not finite, so the step left none."""
    mean_loss: Tensor | None
    """With `report_loss`: the loss whose gradient the step took, on the model's device."""


@dataclass(frozen=True)
class UnusedParameter:
    """A trainable parameter, and the ranks on which it got no gradient."""

    name: str
    ranks: list[int]


class DataParallel:
    """Gives a model's replicas the gradient that one process would compute on the whole batch.

    It does not wrap the model: go on calling that. A step is any number of `accumulate` calls, and
    then one `backward` or `idle`; ranks may differ in both. It adds to each parameter's `grad`:

    - Without weights, the gradient of each call's loss on that call's global batch. Each mean in a
      loss is read from its graph, and taken over all ranks with its own denominator.
    - With weights, Σ weight·∇loss / Σ weight over all passes of all ranks. Each loss is then a mean
      over `weight` rows or tokens.

    A parameter that no rank used gets none. If a pass fails on one rank, the step raises on all,
    and leaves the gradients as they were.

    Making one is collective. It checks that all ranks hold the same model, and gives them rank 0's
    parameters and buffers. Gradients may be views that the next step reuses: clone one to keep it.

    >>> model = torch.nn.Linear(2, 1)
    >>> parallel = lockstep.DataParallel(model, world)
    >>> _ = parallel.backward(model(torch.ones(3, 2)).mean())
    >>> model.bias.grad
    tensor([1.])

    Args:
        model: A module, or its parameters, which are then named by their positions. With a module
            that `fully_shard` has sharded, every rank needs the same number of passes.
        bucket_bytes: Gradients are summed in buckets of about this size, each once it is full.
        bfloat16_transfer: Sends gradients as bfloat16, which is exact to about two digits.
        check_replicas: Compares a slice of the replicas in each step, and raises if they differ.
        buffers: A member of `Buffers`, or its name.
        report_loss: Fills in `StepResult.mean_loss`, for one more small sum in each step.
    """

    @collective
    def __init__(
        self,
        model: Model,
        group: Group,
        *,
        bucket_bytes: int = 16 << 20,
        bfloat16_transfer: bool = False,
        loss_scaling: LossScaling | None = None,
        check_replicas: bool = True,
        buffers: str = Buffers.checked,
        report_loss: bool = False,
    ) -> None:
        self._group = group
        if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
            raise ArgumentError(
                f"expected a plain model, got one in PyTorch's {type(model).__name__}, which "
                "shares its gradients too. Pass the model without it."
            )
        if loss_scaling is not None:
            require_types(LossScaling, vars(loss_scaling).items())
        self._sharded: ShardedGradients | None = None
        is_sharded = bool(sharded_modules(model))
        replicated = model = as_model(model, allows_shards=is_sharded)
        if isinstance(model, nn.Module) and is_sharded:
            if loss_scaling or bfloat16_transfer or buffers in (Buffers.broadcast, Buffers.average):
                raise ArgumentError(
                    "expected no loss_scaling, bfloat16_transfer or shared buffers with a sharded "
                    "model. Leave them out, and give fully_shard a bfloat16 MixedPrecisionPolicy."
                )
            self._sharded = ShardedGradients(model, group)
            replicated = self._sharded.replicated()
        self._core = _core.DataParallel(replicated, group._core, locals(), "")
        if isinstance(model, nn.Module) and self._sharded:
            self._sharded.attach(self._core)
            for name, buffer in model.named_buffers():
                group.broadcast(buffer, label=name)
        self._scales_loss = loss_scaling is not None
        self._checks_replicas = group.size > 1 and check_replicas
        self._watch: Watch | None = None
        self._module = weakref.ref(model) if isinstance(model, nn.Module) else None
        ownership.register(self, model.parameters() if isinstance(model, nn.Module) else model)
        if self._checks_replicas:
            ownership.check_optimizers()

    @property
    def world(self) -> Group:
        """The ranks that share the gradients. After `prepare`, it is the `World`."""
        return self._group

    def backward(self, mean_loss: Tensor, weight: Weight = None, *, label: str = "") -> StepResult:
        """Collective. Runs backward on this rank's last loss of the step, and ends the step.

        A loss that is not certain to be a sum of means and sums is refused, and needs a weight.
        `weight` may be a tensor of one number, such as `mask.sum()`. The host does not wait for one
        on the GPU if each rank has one pass and there is no loss scaling.
        """
        return self._run(mean_loss, weight, label)

    def accumulate(self, mean_loss: Tensor, weight: Weight = None, *, label: str = "") -> None:
        """Collective. Runs backward on a loss, and leaves the step open."""
        self._run(mean_loss, weight, label, is_last=False)

    def backward_sum(
        self, summed_loss: Tensor, weight: Weight = None, *, label: str = ""
    ) -> StepResult:
        """As `backward`, for a loss that is a sum.

        With a weight, the step divides by Σ weight: use that where all of a batch may be masked.
        Without one, the loss is not read, and the ranks' gradients add up.
        """
        return self._run(summed_loss, weight, label, is_summed=True)

    def accumulate_sum(
        self, summed_loss: Tensor, weight: Weight = None, *, label: str = ""
    ) -> None:
        """As `accumulate`, for a loss that is a sum."""
        self._run(summed_loss, weight, label, is_summed=True, is_last=False)

    def idle(self, *, label: str = "") -> StepResult:
        """Collective. Ends the step on a rank without more data. Step the optimizer as usual."""
        if self._sharded:
            raise_locally(
                "idle",
                "expected a pass on every rank, since each rank holds shards that the others need. "
                "Loop over a loader that prepare has returned, which gives this rank a filler.",
            )
        if self._core.find_local_gradient()[0] == 0:
            # A GradScaler makes its state at its first loss, and cannot step without that.
            for scaler in instances_of(torch.amp.GradScaler):
                scaler.scale(torch.zeros((), device=self._group.device))
        return StepResult(*self._core.run_pass(None, 0, None, False, True, "", label))

    @collective
    def clip_grad_norm(self, max_norm: float, *, label: str = "") -> Tensor:
        """Collective. Scales the gradients to a 2-norm of at most that; returns the norm before."""
        if self._sharded:
            return self._sharded.clip_grad_norm(max_norm, label)
        return self._core.clip_grad_norm(max_norm, label)

    @collective
    def verify_replicas(self, buffer_group: Group | None = None, *, label: str = "") -> None:
        """Collective. Raises on every rank, naming the first tensor whose bits differ.

        With `buffer_group`, buffers have to be equal only within it, as with per-node batch norm.
        """
        self._core.verify_replicas((buffer_group or self._group)._core, label)

    @property
    def unused_parameters(self) -> list[UnusedParameter]:
        """The trainable parameters that some rank's backward did not reach in the last step."""
        return [UnusedParameter(**unused) for unused in self._core.unused_parameters()]

    @property
    def loss_scale(self) -> float:
        """The present loss scale; 1 without loss scaling."""
        return self._core.loss_scale()

    def _run(
        self,
        loss: object,
        weight: object,
        label: str,
        *,
        is_summed: bool = False,
        is_last: bool = True,
    ) -> StepResult:
        # The other ranks may be anywhere in the step, so a problem counts as a failed pass.
        problem = self._watch.count_pass() if self._watch else ""
        if sampler_loops:
            problem = problem or count_sampler_pass(self._module() if self._module else None)
        number = None if weight is None else 0.0
        if weight is not None and isinstance(weight, numbers.Real):
            number = float(weight)
        elif weight is not None and not isinstance(weight, Tensor):
            problem = f"expected a number as the weight, got {type_name(weight)}. Pass len(rows)."
        if not isinstance(loss, Tensor):
            problem = (
                f"expected a tensor as the loss, got {type_name(loss)}. Pass the loss itself, or "
                "call idle() on a rank that has no data."
            )
        with self._sharded.running(is_last) if self._sharded else _NOTHING:
            outcome = self._core.run_pass(
                loss if isinstance(loss, Tensor) else None,
                number,
                weight if isinstance(weight, Tensor) else None,
                is_summed,
                is_last,
                problem,
                label,
            )
        return StepResult(*outcome)
