"""Has a trainer compute the loss of one device batch as one process would, and reads that loss."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate import DistributedType, PartialState
from torch import Tensor
from transformers.trainer_utils import unwrap_peft_model

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._integrations.trainer.batches import Batch
from lockstep._integrations.trainer.heads import IGNORED, Head
from lockstep._integrations.trainer.job import gather_real_rows
from lockstep._support import runtime
from lockstep._support.replacing import replaced

# A loss's masks and weights are among the last tensors that its graph saves.
_RECENT_TENSORS = 16
_ALONE = {"num_processes": 1, "distributed_type": DistributedType.NO}


@contextlib.contextmanager
def light_graph() -> Iterator[list[torch.Size]]:
    """Records a graph that can be read but not run backward, since it keeps no activations.

    Gives a list that gets the shape of each activation that something has asked for in vain.
    """
    missed: list[torch.Size] = []
    recent: collections.deque[list[Tensor]] = collections.deque()

    def pack(tensor: Tensor) -> tuple[list[Tensor], torch.Size]:
        is_large = tensor.is_floating_point() and tensor.dim() > 0
        box = [] if is_large and tensor.requires_grad else [tensor.detach()]
        if is_large and box:
            recent.append(box)
            if len(recent) > _RECENT_TENSORS:
                recent.popleft().clear()
        return box, torch.Size() if tensor.is_nested else tensor.shape

    def unpack(packed: tuple[list[Tensor], torch.Size]) -> Tensor:
        box, shape = packed
        if box:
            return box[0]
        missed.append(shape)
        return torch.full((), torch.nan).expand(shape)

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield missed


class Passes:
    """What training and evaluation have in common."""

    def __init__(self, trainer: Any, group: Group) -> None:
        self.head = Head(trainer.model)
        self._trainer, self._group = trainer, group
        self._reader = _core.LossReader(trainer.model)
        # A smoothed loss has two terms, but both are means over the targets.
        self.reads_losses: bool = trainer.label_smoother is None
        self._passes_count = trainer.model_accepts_loss_kwargs or trainer.compute_loss_func
        # A stock head knows its own denominator, which transformers' count can only get wrong.
        module = type(unwrap_peft_model(trainer.model)).__module__
        self._model_takes_count = trainer.model_accepts_loss_kwargs and not module.startswith(
            "transformers."
        )
        self._may_have_several_terms = True
        # What the loss of the present batch may divide a sum by, to make a mean.
        self._known_counts: list[int] = []

    def count_of(self, batch: Batch) -> Tensor:
        """The batch's default count: that of its targets, as in transformers, or else its rows."""
        labels = batch.inputs.get("labels") if isinstance(batch.inputs, Mapping) else None
        if not torch.is_tensor(labels):
            return torch.full((), batch.rows, device=self._trainer.args.device)
        return self.head.targets_of(labels, batch.inputs).ne(IGNORED).sum()

    @contextlib.contextmanager
    def running(self, batch: Batch, count: Tensor) -> Iterator[Any]:
        """Gives the `num_items_in_batch` of the batch alone."""
        trainer, mark = self._trainer, _core.FillerMark()
        objects = self.head.count_objects(batch.inputs)
        self._known_counts = [batch.rows] if objects is None else [batch.rows, objects]
        gather = functools.partial(gather_real_rows, self._group)
        with (
            contextlib.closing(mark),
            # The losses of detection would divide by the mean count of all ranks' objects.
            replaced(PartialState(), **({} if objects is None else _ALONE)),
            replaced(trainer.args, average_tokens_across_devices=False),
            replaced(trainer.accelerator, **({"gather": gather} if self._group.size > 1 else {})),
        ):
            mark.set(batch.is_filler)
            items = self._items_in(batch, count)
            with replaced(
                trainer,
                model_accepts_loss_kwargs=self._model_takes_count,
                _get_num_items_in_batch=lambda *_: items,
            ):
                yield items

    def _items_in(self, batch: Batch, count: Tensor) -> Any:
        method = type(self._trainer)._get_num_items_in_batch
        if method is not transformers.Trainer._get_num_items_in_batch:
            return method(self._trainer, [batch.inputs], self._trainer.args.device)
        return count.clamp(min=1) if self._passes_count and "labels" in batch.inputs else None

    @contextlib.contextmanager
    def recording(self) -> Iterator[_core.TermValues | None]:
        """Slows every operator a little, and so is off once the loss has shown a single term."""
        values = _core.TermValues() if self._may_have_several_terms else None
        try:
            yield values
        finally:
            if values is not None:
                values.stop()

    def read(self, loss: Tensor, count: Tensor, values: _core.TermValues | None) -> _core.LossPart:
        if values is not None:
            values.stop()
        loss, count = loss.mean() if loss.dim() else loss, count.to(loss.device)
        if not self.reads_losses:
            self._may_have_several_terms = False
            return _core.LossReader.take_whole(loss, count)
        part = self._reader.read(loss, count, self._known_counts, values)
        if part.terms > 0 or part.is_unread:
            self._may_have_several_terms = part.terms > 1
        return part

    def warn_of_fallback(self) -> None:
        """Says, once for each trainer, that a loss could not be read."""
        state = self._trainer._lockstep
        if not self.reads_losses or state.has_advised or self._group.rank != 0:
            return
        state.has_advised = True
        found = self._reader.problem or "one without a graph, or with other terms in other batches"
        runtime.advise(
            f"expected a loss that adds up means or sums over the batch, got {found}. So each "
            "device batch weighs as many as its labels other than -100, or else its rows. That is "
            "exact if the loss is one mean over those, and otherwise depends on how the batch is "
            "split. Write each of its terms with mean() or as (x * mask).sum() / mask.sum()."
        )
