"""The methods of `transformers.Trainer` that Lockstep overrides."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import transformers
from torch import nn

from lockstep import _core
from lockstep._comm.world import World
from lockstep._integrations.trainer import job, resuming
from lockstep._integrations.trainer.batches import DealtBatches
from lockstep._integrations.trainer.evaluation import Evaluation, Request
from lockstep._integrations.trainer.order import Accelerator
from lockstep._integrations.trainer.replicas import replicated, separate_random_streams
from lockstep._integrations.trainer.scores import Scores
from lockstep._integrations.trainer.training import Epochs, Steps
from lockstep._support.errors import raise_locally
from lockstep._support.replacing import replaced
from lockstep._training.batch_norm import average_running_statistics
from lockstep._training.offloading.offload import Offload, offload_if

_TESTED = "5.15 to 5.27"
_DECISIONS = [
    f"should_{each}" for each in ("log", "evaluate", "save", "epoch_stop", "training_stop")
]


@dataclass
class State:
    """All that Lockstep keeps on a trainer, under one name that no other library uses."""

    stock_class: str
    scores: Scores
    sync_batch_norm: bool | Literal["node"]
    checks_data: bool
    offload: Offload
    world: World = field(init=False)
    # Ends with the constructor, in which a subclass may already make collective calls.
    construction: contextlib.ExitStack | None = None
    # These three are set only within a call of `train`.
    cleanup: contextlib.ExitStack | None = None
    epochs: Epochs | None = None
    steps: Steps | None = None
    path: str | os.PathLike[str] | None = None
    has_advised: bool = False


class Hooks(transformers.Trainer):  # type: ignore[misc]
    """Comes just before `transformers.Trainer` among the bases, so all overrides still run."""

    _lockstep: State

    def create_accelerator_and_postprocess(self) -> None:
        job.refuse_sharding(self.args, self.model, self._lockstep.stock_class)
        self._lockstep.world = job.join(self.args)
        with replaced(transformers.trainer, Accelerator=Accelerator):
            super().create_accelerator_and_postprocess()
        if self._lockstep.construction is not None:
            self._lockstep.construction.enter_context(job.on_our_back_end())
            if self.model is not None:
                offload_if(self.model, self._lockstep.world, self._lockstep.offload)

    def call_model_init(self, *arguments: Any, **options: Any) -> Any:
        model = super().call_model_init(*arguments, **options)
        offload_if(model, self._lockstep.world, self._lockstep.offload)
        return model

    def _inner_training_loop(self, *arguments: Any, **options: Any) -> Any:
        state = self._lockstep
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(replaced(state, cleanup=cleanup, epochs=None, steps=None))
            cleanup.enter_context(job.on_our_back_end())
            cleanup.enter_context(replaced(transformers.trainer, skip_first_batches=Epochs.skip))
            output = super()._inner_training_loop(*arguments, **options)
            # Rank 0 may still be deleting checkpoints.
            state.world.barrier()
            return output

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        state = self._lockstep
        batches = DealtBatches(
            dataloader, state.world, args, is_training=True, checks_data=state.checks_data
        )
        epochs = Epochs(batches)
        if state.cleanup is not None:
            state.epochs = epochs
        return super().set_initial_training_values(args, epochs)

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        state, args = self._lockstep, self.args
        assert state.cleanup is not None and state.epochs is not None
        if resume_from_checkpoint is not None and not args.ignore_data_skip:
            rows = self.get_total_train_batch_size(args)
            resuming.require_global_batch(resume_from_checkpoint, rows, state.world.size)
        # In this mode accelerate adds autocast and the compiler, but not DDP.
        without_ddp = functools.partial(self.accelerator.prepare_model, evaluation_mode=True)
        with replaced(self.accelerator, prepare_model=without_ddp):
            model, _ = super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        parallel = state.cleanup.enter_context(
            replicated(self.model, state.world, args, state.sync_batch_norm)
        )
        state.steps = Steps(self, state.world, state.epochs, parallel)
        state.cleanup.enter_context(replaced(self, training_step=state.steps.training_step))
        on_substep_end = self.callback_handler.on_substep_end

        def end_substep(*arguments: Any) -> Any:
            # transformers may leave the loop right after this event.
            self.control = on_substep_end(*arguments)
            _share_decisions(self)
            return self.control

        state.cleanup.enter_context(replaced(self.callback_handler, on_substep_end=end_substep))
        separate_random_streams(state.world, self.state.global_step)
        return model, state.epochs

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: Any
    ) -> Any:
        # Each pass gets the count of its own batch, so the ranks need not add up theirs.
        with replaced(self, _get_num_items_in_batch=lambda *_: None):
            return super().get_batch_samples(epoch_iterator, num_batches, device)

    def floating_point_ops(self, inputs: Any) -> Any:
        steps = self._lockstep.steps
        is_real = not steps or (steps.batch is not None and not steps.batch.is_filler)
        return super().floating_point_ops(inputs) if is_real else 0

    def _track_num_input_tokens(self, inputs: Any) -> None:
        steps = self._lockstep.steps
        if steps and steps.batch is not None and self.args.include_num_input_tokens_seen != "no":
            with steps.passes.running(steps.batch, steps.passes.count_of(steps.batch)):
                super()._track_num_input_tokens(inputs)

    def _maybe_log_save_evaluate(self, *arguments: Any, **options: Any) -> None:
        _share_decisions(self)
        has_callbacks = (
            self.control.should_log or self.control.should_evaluate or self.control.should_save
        )
        super()._maybe_log_save_evaluate(*arguments, **options)
        if has_callbacks:
            _share_decisions(self)

    def _load_from_checkpoint(self, *arguments: Any, **options: Any) -> None:
        with _adapters_read_to_host(self.model):
            super()._load_from_checkpoint(*arguments, **options)

    def _load_best_model(self) -> None:
        with _adapters_read_to_host(self.model):
            super()._load_best_model()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        super()._load_rng_state(checkpoint)
        separate_random_streams(self._lockstep.world, self.state.global_step)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            resuming.note_global_batch(output_dir, self.get_total_train_batch_size(self.args))

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        _settle_replicas(self)
        super()._save_checkpoint(model, trial)
        # The next to read the checkpoint may be any rank.
        self._lockstep.world.barrier()

    def _finalize_training(self, *arguments: Any, **options: Any) -> Any:
        if steps := self._lockstep.steps:
            steps.abandon_step()
        _settle_replicas(self)
        return super()._finalize_training(*arguments, **options)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        # With persistent workers, transformers would give the first data set's loader for any.
        getattr(self, "_eval_dataloaders", {}).clear()
        return super().get_eval_dataloader(eval_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        state, args = self._lockstep, self.args
        is_loss_only = (
            args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        )
        request = Request(
            description == "Prediction", is_loss_only, ignore_keys, metric_key_prefix, state.path
        )
        with job.on_our_back_end():
            model = _prepare_for_evaluation(self)
            batches = DealtBatches(
                dataloader, state.world, args, is_training=False, checks_data=state.checks_data
            )
            self.callback_handler.eval_dataloader = _ForCallbacks(dataloader, batches)
            evaluation = Evaluation(self, state.world, state.scores, request)
            return evaluation.run(model, batches)


class _ForCallbacks:
    """The trainer's loader, with the length of the loop that a progress bar is to show."""

    def __init__(self, loader: Iterable[Any], batches: DealtBatches) -> None:
        self._loader, self._batches = loader, batches

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return len(self._batches)


def _adapters_read_to_host(model: Any) -> contextlib.AbstractContextManager[None]:
    """peft would read them to the first GPU on every rank, and copy them between the GPUs."""
    load = getattr(model, "load_adapter", None)
    if load is None or "torch_device" not in inspect.signature(load).parameters:
        return contextlib.nullcontext()
    return replaced(model, load_adapter=functools.partial(load, torch_device="cpu"))


def _share_decisions(trainer: Hooks) -> None:
    """Collective. A callback may decide on one rank alone, as by its clock."""
    own = torch.tensor([bool(getattr(trainer.control, name)) for name in _DECISIONS])
    merged = trainer._lockstep.world.all_reduce(own, label="the callbacks' decisions")
    trainer.control.__dict__.update(zip(_DECISIONS, merged.tolist(), strict=True))


def _share_statistics(trainer: Hooks) -> None:
    """Collective. Batch norm over each machine leaves each with running statistics of its own."""
    state = trainer._lockstep
    if state.sync_batch_norm == "node" and state.world.node.size < state.world.size:
        average_running_statistics(trainer.model, state.world)


def _settle_replicas(trainer: Hooks) -> None:
    """Collective. Before rank 0's replica comes to stand for all."""
    _share_statistics(trainer)
    if parallel := trainer._lockstep.steps and trainer._lockstep.steps.parallel:
        parallel._core.resolve_drift("")


def _prepare_for_evaluation(trainer: Hooks) -> nn.Module:
    """Collective."""
    state, args = trainer._lockstep, trainer.args
    model: nn.Module = trainer.accelerator.prepare_model(trainer.model, evaluation_mode=True)
    if state.cleanup is not None:
        _share_statistics(trainer)
    else:
        if args.fp16_full_eval or args.bf16_full_eval:
            model.to(args.device, torch.float16 if args.fp16_full_eval else torch.bfloat16)
        if state.world.size > 1:
            # A new head has other weights on each rank, unless the script has set a seed.
            _core.share_replica(trainer.model, state.world._core, "")
    model.eval()
    if callable(getattr(trainer.optimizer, "eval", None)):
        trainer.optimizer.eval()
    return model


def require_hooks() -> None:
    """Refuses a release of transformers in which a method that `Hooks` overrides has moved."""
    for name, ours in vars(Hooks).items():
        if not inspect.isfunction(ours):
            continue
        theirs = getattr(transformers.Trainer, name, None)
        expected = list(inspect.signature(ours).parameters)
        if theirs is None:
            problem = "is gone"
        elif "arguments" not in expected and list(inspect.signature(theirs).parameters) != expected:
            problem = "has other parameters"
        else:
            continue
        raise_locally(
            "Trainer",
            f"expected the hooks of transformers {_TESTED}, got {transformers.__version__}, where "
            f"Trainer.{name} {problem}. Install one of those releases, or a newer Lockstep.",
        )
