"""One loop of `evaluate` or `predict`, in which each sample counts once."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import nested_detach
from transformers.trainer_utils import EvalLoopOutput, EvalPrediction, denumpify_detensorize

from lockstep import _core
from lockstep._comm.gather import gather_by_rank
from lockstep._comm.group import Group
from lockstep._comm.world import failing_together
from lockstep._integrations import torchmetrics
from lockstep._integrations.trainer.batches import Batch, DealtBatches
from lockstep._integrations.trainer.metric_inputs import Outputs
from lockstep._integrations.trainer.passes import Passes, light_graph
from lockstep._integrations.trainer.predictions import InFile, InMemory, unpacked
from lockstep._integrations.trainer.scores import Scores
from lockstep._support.errors import Error, raise_locally
from lockstep._support.replacing import replaced


@dataclass
class Request:
    is_prediction: bool
    is_loss_only: bool
    """Whether the caller has no use for predictions."""
    ignore_keys: list[str] | None
    prefix: str
    path: str | os.PathLike[str] | None


def _give_a_graph(model: nn.Module, cleanup: contextlib.ExitStack) -> None:
    """A model that is frozen throughout would give its loss no graph to read."""
    if any(each.requires_grad for each in model.parameters()):
        return
    for parameter in model.parameters():
        # Autocast keeps a copy of each trainable parameter, so the small ones have to do.
        is_small = parameter.dim() < 2 and parameter.is_floating_point()
        if is_small and not _core.is_offloaded(parameter):
            parameter.requires_grad_(True)
            cleanup.callback(parameter.requires_grad_, False)


class Evaluation:
    def __init__(self, trainer: Any, group: Group, scores: Scores, request: Request) -> None:
        self._trainer, self._group, self._scores, self._request = trainer, group, scores, request
        self._passes = Passes(trainer, group)
        self._compute_loss = trainer.compute_loss
        self._is_generated = getattr(trainer.args, "predict_with_generate", False)
        self._tally = _core.LossTally()
        self._memory: InMemory | None = None
        self._file: InFile | None = None
        # With `batch_eval_metrics`: the batch that may yet turn out to be the last.
        self._held: EvalPrediction | None = None
        # This rank's samples, those of them with a loss and with labels, and their targets.
        self._counts = [0, 0, 0]
        self._targets = torch.zeros((), dtype=torch.int64, device=trainer.args.device)
        # TRL's trainers list a score of all ranks for each pass, and log the lists' plain means.
        listed = getattr(trainer, "_metrics", None)
        self._listed = listed.get("eval") if isinstance(listed, dict) else None
        self._pass_counts: list[Tensor] = []
        # Whether `prediction_step` returns the loss of `compute_loss`; None until that is seen.
        self._returns_computed: bool | None = None
        self._may_record = True

    def run(self, model: nn.Module, batches: DealtBatches) -> Any:
        """Collective."""
        trainer, request = self._trainer, self._request
        self._scores.reset(trainer.args.device)
        with contextlib.ExitStack() as stack:
            if request.path is not None:
                self._file = stack.enter_context(
                    contextlib.closing(InFile(self._group, request.path))
                )
            elif not request.is_loss_only and (request.is_prediction or not self._scores_by_batch):
                self._memory = InMemory(self._group, batches.num_samples)
            _give_a_graph(model, stack)
            for (batch,) in batches.steps():
                self._run_batch(model, batch)
                trainer.control = trainer.callback_handler.on_prediction_step(
                    trainer.args, trainer.state, trainer.control
                )
            if self._file is not None:
                self._file.finish()
        return self._finish()

    @property
    def _scores_by_batch(self) -> bool:
        return bool(self._trainer.args.batch_eval_metrics and self._trainer.compute_metrics)

    def _run_batch(self, model: nn.Module, batch: Batch) -> None:
        request, count = self._request, self._passes.count_of(batch)
        is_loss_only = request.is_loss_only and not self._scores.metrics and request.path is None
        computed: list[tuple[Tensor, _core.LossPart]] = []

        def compute_loss(*arguments: Any, **options: Any) -> Any:
            if self._may_record and (read := self._compute_and_read(count, arguments, options)):
                computed.append(read[1:])
                return read[0]
            self._may_record = False
            return self._compute_loss(*arguments, **options)

        with self._passes.running(batch, count):
            with replaced(self._trainer, compute_loss=compute_loss):
                loss, logits, labels = self._trainer.prediction_step(
                    model, batch.inputs, is_loss_only, ignore_keys=request.ignore_keys
                )
            if loss is not None:
                self._tally.add(self._part_of(loss, count, computed))
            if self._listed:
                self._pass_counts.append(count * (not batch.is_filler))
            if not batch.is_filler:
                has = True, loss is not None, labels is not None
                self._counts = [
                    n + batch.rows * more for n, more in zip(self._counts, has, strict=True)
                ]
                self._targets += count
        if logits is not None:
            self._consume(batch, loss, logits, labels)

    def _compute_and_read(
        self, count: Tensor, arguments: Any, options: Any
    ) -> tuple[Any, Tensor, _core.LossPart] | None:
        """None for a model that cannot run with a light graph.

        One kind takes a gradient in its forward pass. Another counts on `no_grad` in evaluation, as
        to call `numpy()`. Any other error comes again when the batch runs without a graph.
        """
        with light_graph() as missed, self._passes.recording() as values:
            try:
                result = self._compute_loss(*arguments, **options)
            except RuntimeError as error:
                if isinstance(error, Error):
                    raise
                return None
            if missed:
                return None
            loss = result[0] if isinstance(result, tuple) else result
            return nested_detach(result), loss.detach(), self._passes.read(loss, count, values)

    def _part_of(
        self, loss: Tensor, count: Tensor, computed: list[tuple[Tensor, _core.LossPart]]
    ) -> _core.LossPart:
        loss = loss.detach().mean()
        if len(computed) == 1 and self._returns_computed is None:
            own = computed[0][0].mean().to(loss)
            self._returns_computed = torch.allclose(own, loss, equal_nan=True)
        if len(computed) == 1 and self._returns_computed:
            return computed[0][1]
        return _core.LossReader.take_whole(loss, count.to(loss.device))

    def _consume(self, batch: Batch, loss: Tensor | None, logits: Any, labels: Any) -> None:
        trainer = self._trainer
        with failing_together(self._group, "evaluate"):
            preprocess = trainer.preprocess_logits_for_metrics
            kept = logits if preprocess is None else preprocess(logits, labels)
            first = kept[0] if preprocess is None and isinstance(kept, tuple) else kept
            head, tokenizer = self._passes.head, trainer.processing_class
            outputs = Outputs(first, labels, batch.inputs, head, self._is_generated, tokenizer)
            if labels is not None and not batch.is_filler:
                self._update_metrics(outputs, logits)
        if labels is None and not self._request.is_prediction and self._has_scores:
            self._refuse_missing_labels()
        if self._file is not None:
            self._file.add(batch, unpacked(first, batch))
        if self._memory is None and not self._scores_by_batch:
            return
        included = trainer.args.include_for_metrics
        losses = loss.repeat(batch.rows) if "loss" in included and loss is not None else None
        inputs = batch.inputs if "inputs" in included else None
        if self._scores_by_batch and labels is not None:
            self._score_batches(None if batch.is_filler else (kept, labels, inputs, losses))
        if self._memory is not None:
            main_input = inputs and inputs[getattr(trainer.model, "main_input_name", "input_ids")]
            values = unpacked((kept, labels, main_input, losses), batch)
            self._memory.add(batch, values, self._remedy_for_memory(outputs))

    @property
    def _has_scores(self) -> bool:
        return bool(self._scores.metrics or self._trainer.compute_metrics)

    def _update_metrics(self, outputs: Outputs, logits: Any) -> None:
        make = self._scores.inputs
        given = make(logits, outputs.labels) if make and self._scores.metrics else None
        for metric in self._scores.metrics:
            if (arguments := given if make else outputs.arguments_for(metric)) is not None:
                metric.update(*arguments)

    def _score_batches(self, own: tuple[Any, ...] | None) -> None:
        for values in filter(None, gather_by_rank(self._group, own)):
            if self._held is not None:
                self._compute_metrics(self._held, compute_result=False)
            self._held = EvalPrediction(*values)

    def _compute_metrics(self, prediction: EvalPrediction, **options: bool) -> Any:
        # Every rank is given all samples, which a merge would count once for each rank.
        with torchmetrics.unmerged():
            return self._trainer.compute_metrics(prediction, **options)

    def _remedy_for_memory(self, outputs: Outputs) -> str:
        if self._request.is_prediction:
            return 'Stream them to a file with predict(data, path="predictions.npy").'
        return (
            f"In place of compute_metrics, pass metrics=[{outputs.suggest_metric()}], "
            "which keeps only counts."
        )

    def _refuse_missing_labels(self) -> NoReturn:
        raise_locally(
            "evaluate",
            f"expected labels to score, named {self._trainer.label_names}, got batches without "
            "them. Add them to the data set, name them in label_names, or call predict.",
        )

    def _weigh_listed_scores(self) -> None:
        weights = self._group.all_reduce(torch.stack(self._pass_counts).cpu().double())
        for scores in (self._listed or {}).values():
            if len(scores) >= len(weights):
                own = torch.tensor(scores[-len(weights) :], dtype=torch.float64)
                scores[:] = [((own * weights)[weights > 0].sum() / weights.sum()).item()]

    def _finish(self) -> Any:
        trainer, request = self._trainer, self._request
        if self._pass_counts:
            self._weigh_listed_scores()
        totals = self._group.all_reduce(torch.tensor([*self._counts, int(self._targets)]))
        samples, with_loss, with_labels, targets = totals.tolist()
        if not request.is_prediction:
            if samples == 0 or (targets == 0 and (with_loss or with_labels)):
                found = "only labels of -100" if samples else "an empty data set"
                raise_locally(
                    "evaluate", f"expected something to score, got {found}. Pass another."
                )
            if not with_loss and not with_labels and (self._memory is None or self._has_scores):
                self._refuse_missing_labels()

        scores: dict[str, Any] = {}
        if with_loss:
            loss, is_exact = self._tally.compute(self._group._core, trainer.args.device, "")
            scores["loss"] = loss.item()
            # With generation, transformers calls the model itself, whose loss is over tokens.
            if not is_exact and not self._is_generated:
                self._passes.warn_of_fallback()
        if with_labels and self._scores.metrics:
            scores |= self._scores.compute(self._group, scores)
        values: list[Any] = [None] * 4
        if self._memory is not None and samples:
            values = self._memory.finish(concatenates=trainer.args.eval_do_concat_batches) or values
        if self._held is not None:
            scores = self._compute_metrics(self._held, compute_result=True) | scores
        elif trainer.compute_metrics and values[0] is not None and values[1] is not None:
            scores = self._compute_metrics(EvalPrediction(*values)) | scores
        start = f"{request.prefix}_"
        named = {start + key.removeprefix(start): value for key, value in scores.items()}
        return EvalLoopOutput(values[0], values[1], denumpify_detensorize(named), samples)
