"""One run of a trainer's loop, whose steps have the gradient of the global batch."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._integrations.trainer.batches import Batch, DealtBatches
from lockstep._integrations.trainer.passes import Passes, light_graph
from lockstep._support import generators
from lockstep._support.errors import raise_locally
from lockstep._support.replacing import replaced
from lockstep._training.data_parallel import DataParallel


class Epochs:
    """The loader that the trainer's loop sees. Each step has `gradient_accumulation_steps` items.

    A step with fewer passes begins with empty ones, since that loop ends a step by counting.
    """

    def __init__(self, batches: DealtBatches) -> None:
        self.dataset = batches.dataset
        self.waiting: collections.deque[Batch | None] = collections.deque()
        self._batches = batches
        self._epoch = 0
        self._steps_to_skip = 0

    def __len__(self) -> int:
        return len(self._batches) * self._batches.passes

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def skip(self, passes: int) -> Epochs:
        self._steps_to_skip = passes // self._batches.passes
        return self

    def __iter__(self) -> Iterator[Any]:
        first = 0
        if not self._batches.order.is_stream:
            first, self._steps_to_skip = self._steps_to_skip, 0
        for step in self._batches.steps(self._epoch, first):
            # transformers counts all epochs of a stream without a length as one.
            if self._steps_to_skip > 0:
                self._steps_to_skip -= 1
                continue
            padded = [*[None] * (self._batches.passes - len(step)), *step]
            self.waiting = collections.deque(padded)
            yield from ({} if batch is None else batch.inputs for batch in padded)


@contextlib.contextmanager
def _without_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Undoes what forward passes do to the generators and to buffers such as batch norm's."""
    buffers = [(buffer.data, buffer.detach().clone()) for buffer in model.buffers()]
    with generators.preserved(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    for buffer, before in buffers:
        buffer.copy_(before)


class Steps:
    """Stands for the trainer's `training_step`, `compute_loss` and `accelerator.backward`."""

    def __init__(
        self, trainer: Any, group: Group, epochs: Epochs, parallel: DataParallel | None
    ) -> None:
        self.batch: Batch | None = None
        self.passes = Passes(trainer, group)
        self._trainer, self._group, self._epochs = trainer, group, epochs
        self.parallel = parallel
        self._training_step = trainer.training_step
        self._compute_loss = trainer.compute_loss
        self._plain_backward = trainer.accelerator.backward
        self._accumulation: int = trainer.args.gradient_accumulation_steps
        self._parameters = list(trainer.model.parameters())
        self._step: _core.SplitStep | None = None
        self._computed: tuple[Tensor, Any] | None = None
        # The whole loss of the step, once its last pass has run.
        self._loss: Tensor | None = None
        self._has_run_backward = False

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Returns the loss of the global batch from a step's last pass, and 0 from the others."""
        if len(self._epochs.waiting) == self._accumulation:
            self.abandon_step()
        self.batch = batch = self._epochs.waiting.popleft()
        self._loss, self._has_run_backward = None, False
        if batch is not None:
            self._run(
                model, batch._replace(inputs=inputs), functools.partial(self._backward, model)
            )
            if not self._has_run_backward:
                _refuse_backward("none")
        device = self._trainer.args.device
        return torch.zeros((), device=device) if self._loss is None else self._loss.to(device)

    def abandon_step(self) -> None:
        """A callback may stop an epoch in the middle of a step."""
        if self._step is not None and self.parallel is not None:
            self.parallel.idle()
        if self._step is not None:
            self._trainer.model.zero_grad()
        self._step = None

    def _run(self, model: nn.Module, batch: Batch, consume: Callable[..., None]) -> None:
        """Runs the trainer's own step, and gives `consume` the loss that it would run backward."""
        trainer, count = self._trainer, self.passes.count_of(batch)
        # Such a class divides by counts of its own, as TRL's GRPO does, and is taken at its word.
        scales_itself = getattr(trainer, "loss_is_scaled_for_ga", None) and (
            "labels" not in batch.inputs
        )
        passes = self._accumulation if scales_itself else 1

        def backward(loss: Tensor, **options: Any) -> None:
            if scales_itself:
                part = _core.LossReader.take_whole(loss * passes, count)
            else:
                part = self.passes.read(self._undivided(loss), count, values)
            consume(part, not scales_itself, **options)

        with (
            self.passes.running(batch, count) as items,
            self.passes.recording() as values,
            replaced(trainer.accelerator, backward=backward),
            replaced(
                trainer, current_gradient_accumulation_steps=passes, compute_loss=self._note_loss
            ),
        ):
            self._training_step(model, batch.inputs, items)
        self._computed = None

    def _note_loss(self, *arguments: Any, **options: Any) -> Any:
        result = self._compute_loss(*arguments, **options)
        loss = result[0] if isinstance(result, tuple) else result
        self._computed = loss, loss.grad_fn
        # Reading a graph unpacks what it has saved, which hooks that offload may allow only once.
        if getattr(self._trainer.args, "activation_offloading", False):
            self.passes.reads_losses = False
        return result

    def _undivided(self, loss: Tensor) -> Tensor:
        """A `training_step` may divide its loss by the number of passes, as the stock one does."""
        computed, computed_node = self._computed or (None, None)
        node: Any = loss.grad_fn
        if node is None or node is computed_node or node.name() != "DivBackward0":
            return loss
        divisor = torch.as_tensor(node._saved_other)
        if not divisor.is_cpu or divisor.dim() or divisor.item() not in (1, self._accumulation):
            return loss
        is_intact = computed is not None and computed.grad_fn is node.next_functions[0][0]
        return computed if computed is not None and is_intact else loss * divisor.item()

    def _backward(
        self, model: nn.Module, part: _core.LossPart, was_read: bool, **options: Any
    ) -> None:
        if self._has_run_backward and self._accumulation > 1:
            _refuse_backward("several")
        self._has_run_backward = True
        later = [batch for batch in self._epochs.waiting if batch is not None]
        # A step waits with its plan for the first pass in which some rank's loss has a term.
        if self._step is None or self._step.is_constant:
            self._step = self._plan(model, part, later)
        self._run_backward(self._step.scale(part), not later, options)
        if later:
            return
        step, self._step = self._step, None
        gradients = [each.grad for each in self._parameters if each.grad is not None]
        loss, is_exact = step.finish(gradients if self._accumulation > 1 else [])
        self._loss = loss if self._loss is None else self._loss
        is_split = self._group.size * self._accumulation > 1
        if was_read and is_split and not (is_exact or step.is_constant):
            self.passes.warn_of_fallback()

    def _plan(self, model: nn.Module, first: _core.LossPart, later: list[Batch]) -> _core.SplitStep:
        step = _core.SplitStep(self._group._core, first, "")
        uncounted = None
        if later and step.needs_counts:
            with _without_trace(model, self._trainer.args.device), light_graph():
                for batch in later:
                    unspoilt = batch._replace(inputs=copy.copy(batch.inputs))
                    self._run(model, unspoilt, lambda part, *_, **__: step.count(part))
        elif later:
            counts = [self.passes.count_of(batch) * (not batch.is_filler) for batch in later]
            uncounted = torch.stack(counts).sum()
        step.plan(uncounted)
        return step

    def _run_backward(self, loss: Tensor, is_last: bool, options: dict[str, Any]) -> None:
        if self.parallel is None:
            self._plain_backward(loss, **options)
            return
        if options:
            raise_locally(
                "Trainer",
                f"expected a plain backward pass, got one with `{min(options)}`. Remove that "
                "argument, or choose an optimizer that does not step within backward as LOMO does.",
            )
        if (scaler := self._trainer.accelerator.scaler) is not None:
            loss = scaler.scale(loss)
        if is_last:
            self.parallel.backward_sum(loss)
        else:
            self.parallel.accumulate_sum(loss)


def _refuse_backward(found: str) -> NoReturn:
    raise_locally(
        "Trainer",
        f"expected one call of self.accelerator.backward in training_step, got {found}. Add up the "
        "losses of a batch, and pass them to that call.",
    )
