"""Hugging Face's trainers, which give the answer of one process on any number of ranks.

Install it with the extra `lockstep-torch[transformers]`.
"""

from __future__ import annotations

import contextlib
import functools
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import transformers
from torch import nn

from lockstep._comm.world import World
from lockstep._integrations.trainer import job
from lockstep._integrations.trainer.hooks import Hooks, State, require_hooks
from lockstep._integrations.trainer.scores import Scores
from lockstep._metrics.metric import Metric
from lockstep._support.errors import raise_locally
from lockstep._support.replacing import replaced
from lockstep._training.offloading.offload import Offload

__all__ = ["Trainer", "wrap"]

Metrics = Sequence[Metric[Any] | nn.Module] | Mapping[str, Metric[Any] | nn.Module]


class _Options:
    """Takes the arguments of the class that was wrapped, and these.

    Args:
        metrics: Lockstep's or torchmetrics', in place of `compute_metrics`. Each rank updates them
            with its own samples, so no logits are gathered or kept. Their numbers are logged as
            `eval_accuracy`, or from a dict of metrics as `eval_NAME_accuracy`.
        metric_inputs: Turns a batch's logits and labels into the arguments of `update`. By default
            those are the model's first output, or what `preprocess_logits_for_metrics` makes of
            its outputs, and the labels. For a stock metric they are aligned as the loss does it.
        per_class: Also logs the scores of each class, as `eval_f1/3`.
        sync_batch_norm: True takes batch statistics over all ranks, "node" over each machine's,
            and False over each rank's own rows.
        check_data: Compares some samples between the ranks, and raises if they differ.
        offload: True, or a dict of `lockstep.offload`'s options, keeps the model's frozen weights
            on the host.
    """

    _lockstep: State

    def __init__(
        self: Any,
        *arguments: Any,
        metrics: Metrics = (),
        metric_inputs: Callable[[Any, Any], tuple[Any, ...]] | None = None,
        per_class: bool = False,
        sync_batch_norm: bool | Literal["node"] = True,
        check_data: bool = True,
        offload: Offload = False,
        **options: Any,
    ) -> None:
        require_hooks()
        if sync_batch_norm not in (True, False, "node"):
            cause = f"expected True, False or 'node' as sync_batch_norm, got {sync_batch_norm!r}."
            raise_locally("Trainer", f"{cause} Correct it.")
        bases = type(self).__mro__
        stock = bases[bases.index(_Options) + 1]
        stock = transformers.Trainer if stock is Hooks else stock
        scores = Scores(metrics, metric_inputs, per_class)
        self._lockstep = State(stock.__name__, scores, sync_batch_norm, check_data, offload)
        job.leave_nccl_on_shared_gpus()
        with contextlib.ExitStack() as stack, replaced(self._lockstep, construction=stack):
            super().__init__(*arguments, **options)
        job.refuse_gpus_of_one_process(self.args)
        if scores.metrics and self.compute_metrics:
            raise_locally(
                "Trainer",
                "expected metrics or compute_metrics, got both. The second would gather all "
                "logits, so make it a lockstep.Metric.",
            )

    @property
    def world(self) -> World:
        """All the ranks: the program's `World` if it has one, or else one of the trainer's own."""
        own: World = vars(self).get("world", self._lockstep.world)
        return own

    @world.setter
    def world(self, value: Any) -> None:
        # A subclass may use the name for something of its own.
        vars(self)["world"] = value

    def predict(
        self, *arguments: Any, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> Any:
        """With `path`, streams the predictions to that `.npy` file, and returns only the scores.

        They are the model's first output or the generated tokens, or what
        `preprocess_logits_for_metrics` makes of the outputs. Shorter rows are filled with -100.
        """
        with replaced(self._lockstep, path=path):
            return super().predict(*arguments, **options)  # type: ignore[misc]


@functools.cache
def _wrap(cls: Any) -> type:
    bases = (_Options, Hooks) if cls is transformers.Trainer else (_Options, cls, Hooks)
    return type(cls.__name__, bases, {"__module__": __name__, "__doc__": _Options.__doc__})


def wrap(cls: type) -> Any:
    """A subclass of a trainer's class whose results depend only on the global batch.

    That is the batch of a device, times the ranks, times the accumulation. The class takes the
    further arguments that `Trainer` describes. It also serves as a decorator.

    >>> import transformers
    >>> Seq2SeqTrainer = lockstep.transformers.wrap(transformers.Seq2SeqTrainer)
    """
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise_locally(
            "wrap",
            f"expected a subclass of transformers.Trainer, got {reprlib.repr(cls)}. Pass the class "
            "itself, and call the result: wrap(SFTTrainer)(model, args).",
        )
    return cls if issubclass(cls, _Options) else _wrap(cls)  # type: ignore[arg-type]


Trainer = wrap(transformers.Trainer)
