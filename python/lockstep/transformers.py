"""Hugging Face's `Trainer`, with evaluation in bounded memory in which each sample counts once.

Install it with the extra `lockstep-torch[transformers]`. It is tested with transformers 5.27.
"""

from __future__ import annotations

import contextlib
import inspect
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NoReturn

import torch
import transformers

from lockstep import _backend
from lockstep._batch_norm import average_running_statistics, synchronize_batch_norm
from lockstep._core import Report
from lockstep._errors import refuse, type_name
from lockstep._group import Group
from lockstep._metric import Metric, compute_all
from lockstep._metrics import Summary
from lockstep._predictions import Collector
from lockstep._world import World

# ruff: noqa: ANN401

__all__ = ["Trainer"]

_TESTED = "5.27"
# What is overridden, and the parameters that are read there.
_HOOKS = {
    "call_model_init": [],
    "evaluate": [],
    "evaluation_loop": ["dataloader", "description", "prediction_loss_only", "ignore_keys"],
    "predict": ["test_dataset", "ignore_keys", "metric_key_prefix"],
    "prediction_step": ["model", "inputs", "prediction_loss_only", "ignore_keys"],
}


def _refuse_release(problem: str) -> NoReturn:
    refuse(
        None,
        "Trainer",
        f"expected the hooks of transformers {_TESTED}, got {transformers.__version__}, where "
        f"{problem}. Install transformers=={_TESTED}.*, or a newer Lockstep.",
    )


def _require_hooks() -> None:
    for name, expected in _HOOKS.items():
        hook = getattr(transformers.Trainer, name, None)
        if hook is None:
            _refuse_release(f"Trainer.{name} is gone")
        if list(inspect.signature(hook).parameters)[1 : len(expected) + 1] != expected:
            _refuse_release(f"Trainer.{name} has other parameters")


def _first_rows(batch: Any, count: int, rows: int) -> Any:
    """The first `count` of a batch of `rows`."""
    if isinstance(batch, Mapping):
        return {name: _first_rows(part, count, rows) for name, part in batch.items()}
    has_rows = batch.dim() > 0 if torch.is_tensor(batch) else isinstance(batch, list | tuple)
    return batch[:count] if has_rows and len(batch) == rows else batch


def _repeat_rows(batch: Any, rows: int) -> Any:
    """Fills a batch up to `rows` again."""
    if isinstance(batch, tuple):
        return tuple(_repeat_rows(part, rows) for part in batch)
    is_short = torch.is_tensor(batch) and batch.dim() > 0 and 0 < len(batch) < rows
    return batch[torch.arange(rows) % len(batch)] if is_short else batch


def _numbers_of(name: str, result: object, is_prefix: bool) -> dict[str, float]:
    prefix = f"{name}_" if is_prefix else ""
    if isinstance(result, Report):
        return result.to_dict(prefix)
    if isinstance(result, Mapping):
        return {f"{prefix}{key}": float(value) for key, value in result.items()}
    if isinstance(result, numbers.Real | torch.Tensor):
        return {name: float(result)}
    refuse(
        None,
        "Trainer",
        f"expected a Report, a dict or a number from the metric {name}, got {type_name(result)}. "
        "Return one of those from its finish.",
    )


@dataclass
class _Loop:
    """One pass over a data set."""

    keeps_predictions: bool
    loss: Summary = field(default_factory=Summary)
    samples: Summary = field(default_factory=Summary)
    steps: int = 0
    next_row: int = 0


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Takes the arguments of `transformers.Trainer`, and these.

    Parameters that a step leaves unused need no `ddp_find_unused_parameters`. Training is otherwise
    as in transformers.

    Args:
        metrics: In place of `compute_metrics`. Each rank updates them with its own samples, so no
            logits are gathered or kept. Their numbers are logged as `eval_accuracy`, or from a
            dict of metrics as `eval_NAME_accuracy`.
        metric_inputs: Turns a batch's logits and labels into the arguments of `update`. By default
            those are the labels and the model's first output, or what
            `preprocess_logits_for_metrics` makes of its outputs.
        sync_batch_norm: True takes batch statistics over all ranks, and "node" over each machine's.
    """

    def __init__(
        self,
        model: torch.nn.Module | None = None,
        args: transformers.TrainingArguments | None = None,
        *others: Any,
        metrics: Sequence[Metric[Any]] | Mapping[str, Metric[Any]] = (),
        metric_inputs: Callable[[Any, Any], tuple[Any, ...]] | None = None,
        sync_batch_norm: bool | Literal["node"] = False,
        **options: Any,
    ) -> None:
        _require_hooks()
        self._has_names = isinstance(metrics, Mapping)
        listed = metrics if isinstance(metrics, Sequence) else [metrics]
        self._metrics: list[tuple[str, Any]] = (
            list(metrics.items())
            if isinstance(metrics, Mapping)
            else [(type(metric).__name__.lower(), metric) for metric in listed]
        )
        self._metric_inputs = metric_inputs
        self._sync_batch_norm = sync_batch_norm
        self._loop: _Loop | None = None
        self._collector: Collector | None = None
        self._ranks: Group | None = None
        if args is not None and args.ddp_find_unused_parameters is None:
            # DDP cannot search a graph that backward builds anew.
            is_reentrant = (args.gradient_checkpointing_kwargs or {}).get("use_reentrant", False)
            args.ddp_find_unused_parameters = not is_reentrant
        super().__init__(model, args, *others, **options)
        self._require_usable()
        self._synchronize(self.model)

    @property
    def world(self) -> Group:
        """All the ranks: the program's `World` if it has one, or else one of the trainer's own."""
        if self._ranks is None and _backend.open_worlds:
            self._ranks = Group(_backend.open_worlds[-1].group())
        if self._ranks is None:
            self._ranks = World(share_gpus=True, gpu=self.args.device.index)
        return self._ranks

    def _require_usable(self) -> None:
        def require(condition: object, problem: str) -> None:
            if not condition:
                refuse(None, "Trainer", problem)

        for _, metric in self._metrics:
            require(
                isinstance(metric, Metric),
                f"expected Lockstep's metrics, got {type_name(metric)}. Pass a function as "
                "compute_metrics.",
            )
        require(
            not (self._metrics and self.compute_metrics),
            "expected metrics or compute_metrics, got both. The second would gather all logits, so "
            "make it a lockstep.Metric.",
        )
        require(
            self._sync_batch_norm in (True, False, "node"),
            f"expected True, False or 'node' as sync_batch_norm, got {self._sync_batch_norm!r}. "
            "Correct it.",
        )
        require(
            self.world.size == self.args.world_size,
            f"expected transformers to use the job's {self.world.size} ranks, got "
            f"{self.args.world_size}. On CPUs, pass use_cpu=True to TrainingArguments.",
        )
        layout = self.accelerator.parallelism_config
        require(
            not (self._metrics and layout and layout.non_data_parallel_size > 1),
            "expected ranks with samples of their own, got tensor or context parallelism. Use "
            "compute_metrics with that.",
        )

    def _synchronize(self, model: torch.nn.Module) -> None:
        if self._sync_batch_norm:
            group = self.world.node if self._sync_batch_norm == "node" else self.world
            synchronize_batch_norm(model, group)

    def call_model_init(self, *arguments: Any, **options: Any) -> Any:
        model = super().call_model_init(*arguments, **options)
        if self._ranks is not None:
            self._synchronize(model)
        return model

    @contextlib.contextmanager
    def _as_one_process(self) -> Iterator[None]:
        """Turns off the arguments that would make the scores depend on the number of ranks."""
        args = self.args
        given = args.average_tokens_across_devices, args.dataloader_drop_last
        args.average_tokens_across_devices = args.dataloader_drop_last = False
        try:
            yield
        finally:
            args.average_tokens_across_devices, args.dataloader_drop_last = given

    def evaluate(self, *arguments: Any, **options: Any) -> Any:
        with self._as_one_process() if self._metrics else contextlib.nullcontext():
            return super().evaluate(*arguments, **options)

    def predict(
        self,
        test_dataset: Any,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "test",
        *,
        path: str | os.PathLike[str] | None = None,
    ) -> Any:
        """With `path`, streams the predictions to that `.npy` file, and returns only the scores.

        They are the model's first output, or what `preprocess_logits_for_metrics` makes of its
        outputs, and must have the same shape for all samples.
        """
        if path is not None:
            self._collector = Collector(len(test_dataset), self.world, path=path)
        try:
            with self._as_one_process():
                output = super().predict(test_dataset, ignore_keys, metric_key_prefix)
            if self._collector is not None:
                self._collector.finish()
        finally:
            self._collector = None
        return output

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        """Theirs runs the model. `prediction_step` gives it nothing to gather."""
        if self._sync_batch_norm == "node" and self.world.node.size < self.world.size:
            average_running_statistics(self.model, self.world)
        arguments = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not self._metrics and self._collector is None:
            return super().evaluation_loop(*arguments)
        for _, metric in self._metrics:
            metric.reset()
        loop = self._loop = _Loop(description == "Prediction" and self._collector is None)
        try:
            output = super().evaluation_loop(*arguments)
        finally:
            self._loop = None
        if loop.steps == 0 and output.num_samples > 0 and self.world.rank == 0:
            _refuse_release("evaluation_loop does not call prediction_step")

        metrics = [metric for _, metric in self._metrics]
        loss, samples, *results = compute_all(self.world, [loop.loss, loop.samples, *metrics])
        scores: dict[str, float] = {}
        for (name, _), result in zip(self._metrics, results, strict=True):
            own = _numbers_of(name, result, self._has_names)
            if twice := [key for key in own if key in scores and own[key] != scores[key]]:
                problem = f"expected different names, got two of '{twice[0]}'"
                refuse(None, "Trainer", f"{problem}. Pass the metrics as a dict.")
            scores |= own
        # A metric's own loss, as that of `Perplexity`, is the more exact.
        scores = ({"loss": loss.mean} if loss.weight > 0 else {}) | scores
        output.metrics.update({f"{metric_key_prefix}_{key}": scores[key] for key in scores})
        return output._replace(num_samples=round(samples.sum))

    def _count_new_rows(self, rows: int) -> int:
        """The loader fills up the last batches with samples that have come before."""
        loader = self.accelerator.gradient_state
        if (
            not loader.end_of_dataloader
            or self.world.size == 1
            or not self.accelerator.even_batches
        ):
            return rows
        if loader.remainder < 0:
            refuse(
                None,
                "Trainer",
                "expected a data set with a length, got one whose last batches are filled up with "
                "an unknown number of repeats. Give it a __len__, or leave dispatch_batches on.",
            )
        if loader.remainder == 0:
            return rows
        return int(min(max(loader.remainder - self.world.rank * rows, 0), rows))

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> Any:
        loop = self._loop
        if loop is None:
            return super().prediction_step(model, inputs, prediction_loss_only, ignore_keys)
        rows = transformers.trainer_pt_utils.find_batch_size(inputs) or self.args.eval_batch_size
        count = self._count_new_rows(rows)
        stride = rows if self.accelerator.even_batches else self.args.eval_batch_size
        first_row = loop.next_row + self.world.rank * stride
        loop.next_row += self.world.size * stride
        loop.steps += 1

        # A rank with nothing new still runs the model, whose weights may be sharded.
        batch = _first_rows(inputs, count, rows) if 0 < count < rows else inputs
        loss, logits, labels = super().prediction_step(model, batch, False, ignore_keys)
        if count > 0:
            loop.samples.update(count)
            if loss is not None:
                loop.loss.update(loss, weight=count)
            self._consume(logits, labels, torch.arange(first_row, first_row + count))
        if not loop.keeps_predictions:
            return None, None, None
        # Their gather takes whole batches, and drops what lies beyond the data set.
        return None, _repeat_rows(logits, rows), _repeat_rows(labels, rows)

    def _consume(self, logits: Any, labels: Any, rows: torch.Tensor) -> None:
        predictions = logits[0] if isinstance(logits, tuple) else logits
        if self.preprocess_logits_for_metrics is not None:
            predictions = self.preprocess_logits_for_metrics(logits, labels)
        if self._collector is not None:
            self._collector.append(rows, predictions)
        if labels is None or not self._metrics:
            return
        inputs = (
            self._metric_inputs(logits, labels) if self._metric_inputs else (predictions, labels)
        )
        for _, metric in self._metrics:
            metric.update(*inputs)
