"""The checkpoints of a training run."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lockstep import _core
from lockstep._checkpoints.saved_parts import (
    SavedGenerators,
    SavedOptimizer,
    SavedScheduler,
    SavedTransients,
    Stateful,
)
from lockstep._comm.group import Group
from lockstep._metrics import torchmetrics
from lockstep._support import runtime
from lockstep._support.arguments import Model, as_model, unwrapped
from lockstep._support.errors import ArgumentError, type_name
from lockstep._support.signatures import collective
from lockstep._support.state import StateDict, flatten, unflatten
from lockstep._training import ownership
from lockstep._training.data_parallel import DataParallel
from lockstep._training.loading.sampler import Sampler
from lockstep_backend.torch_internals import transient_buffers


@dataclass(frozen=True)
class Progress:
    """How far training has come. It goes on with `sampler.epoch(epoch, batch)`."""

    step: int = 0
    """The number of steps taken. It names the checkpoint."""
    epoch: int = 0
    batch: int = 0
    values: dict[str, Any] = field(default_factory=dict)
    """Your own. Rank 0's are saved, and every rank gets them back, with tensors on the CPU."""


@dataclass(frozen=True)
class KeepBest:
    """Which checkpoint is the best: by the number `value` among its values, highest or `lowest`."""

    value: str
    lowest: bool = False


class _ExtraState:
    """What a module adds to its `state_dict` beside its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def state_dict(self) -> dict[str, Any]:
        return {"extra_state": self.module.get_extra_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.module.set_extra_state(state["extra_state"])


def _functions_of(
    name: str, item: Stateful, group: Group
) -> tuple[Callable[[], StateDict], Callable[[StateDict], None]]:
    if torchmetrics.is_torchmetric(item):
        item = torchmetrics.SavedMetric(item)
    if not hasattr(item, "state_dict") or not hasattr(item, "load_state_dict"):
        raise ArgumentError(
            f"expected '{name}' to have state_dict and load_state_dict, got {type_name(item)}. "
            "Pass plain values to save(), in `values`."
        )
    extra = {"group": group} if "group" in inspect.signature(item.state_dict).parameters else {}

    def load(state: StateDict) -> None:
        item.load_state_dict(unflatten(state), **extra)

    return lambda: flatten(item.state_dict(**extra)), load


class Checkpoints:
    """The checkpoints of one training run, in a folder that every rank can reach.

    Any number of ranks can resume what any other saved, with the optimizer sharded or not, in
    Python or in C++. The same number goes on bit for bit. The files are safetensors and JSON, and
    hold no pickle. All its calls are collective, and so is making one.

    >>> model = torch.nn.Linear(2, 1)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> checkpoints = lockstep.Checkpoints(folder, model, world, optimizers=[optimizer])
    >>> checkpoints.resume() is None
    True
    >>> checkpoints.save(step=10, values={"loss": 0.5}).name
    'step-00000010'
    >>> checkpoints.resume()
    Progress(step=10, epoch=0, batch=0, values={'loss': 0.5})

    Args:
        model: A module, or its parameters, which are then named by their positions.
        optimizers: Of any class. A program that resumes lists them as the one that saved did, or
            lists none to do without; likewise `schedulers` and `loss_scales`.
        loss_scales: Those `DataParallel` objects whose loss scaling is to be saved.
        sampler: If given, `resume` refuses a position that was counted in another order.
        keep: How many of the newest to keep. The last one with finite weights stays too.
        keep_best: Also keeps the one with the best score, and of equal ones the first.
        objects: By any names, whatever has `state_dict` and `load_state_dict`: a prepared
            loader, a metric or an averaged model. If ranks give different states, each gets its own
            back, and another number of ranks cannot resume them.
        trainable_only: Leaves out the frozen tensors that are as they were when this object was
            made, such as the base of a LoRA model. `resume` checks that the model has those.
    """

    @collective
    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: Model,
        group: Group,
        *,
        optimizers: Iterable[Optimizer] = (),
        schedulers: Iterable[Stateful] = (),
        loss_scales: Iterable[DataParallel] = (),
        sampler: Sampler | None = None,
        keep: int = 2,
        keep_best: KeepBest | None = None,
        objects: Mapping[str, Stateful] | None = None,
        trainable_only: bool = False,
    ) -> None:
        self._group = group
        self._model = as_model(model)
        loss_scales = list(loss_scales)
        self._names: dict[torch.Tensor, str] = {}
        self._optimizers = [SavedOptimizer(each, self._names) for each in optimizers]
        self._schedulers = [SavedScheduler(each) for each in schedulers]
        self._generators = SavedGenerators(group)
        self._transients = SavedTransients(self._modules())
        functions = {
            name: _functions_of(name, item, group)
            for name, item in {**(objects or {}), **self._own_objects()}.items()
        }
        self._prepare(with_state=False)
        scaling = [o for o in ownership.owners_of(self._names) if getattr(o, "_scales_loss", False)]
        if self._optimizers and group.rank == 0 and set(scaling) - set(loss_scales):
            runtime.advise("the loss scale is not saved. List the DataParallel in `loss_scales`.")
        options = locals() | {
            "optimizers": [optimizer.core for optimizer in self._optimizers],
            "loss_scales": [parallel._core for parallel in loss_scales],
            "sampler": sampler._core if sampler else None,
        }
        self._core = _core.Checkpoints(
            folder, self._model, group._core, len(self._schedulers), functions, options, ""
        )
        self._referred_to = (loss_scales, sampler)
        # Also at exit, so that a save in the background ends.
        weakref.finalize(self, self._core.close)

    @collective
    def save(
        self, *, step: int, epoch: int = 0, batch: int = 0, values: Mapping[str, Any] | None = None
    ) -> Path:
        """Saves, between steps, and returns the new checkpoint's folder once it is on disk.

        A crash or an error before that leaves the earlier checkpoints as they were. The arguments
        are those of `Progress`.
        """
        folder = self._save(Progress(step, epoch, batch), values, in_background=False)
        assert folder is not None
        return folder

    @collective
    def save_async(
        self, *, step: int, epoch: int = 0, batch: int = 0, values: Mapping[str, Any] | None = None
    ) -> None:
        """As `save`, but returns once the state has been copied, and writes it in the background.

        The next call of this object waits for that, and raises its error. If there is none, an
        error ends the process with status 1.
        """
        self._save(Progress(step, epoch, batch), values, in_background=True)

    def wait(self) -> Path | None:
        """The folder of the last `save_async` once it is on disk; None if none is left."""
        return self._core.wait()

    @collective
    def resume(self) -> Progress | None:
        """Loads the newest checkpoint, or returns None if there is none.

        A damaged one is skipped with a message. If all are damaged, or the newest intact one does
        not fit this program, it raises on every rank and changes nothing.
        """
        return self._resume(best=False)

    @collective
    def resume_best(self) -> Progress | None:
        """The same for the best checkpoint by `keep_best`."""
        return self._resume(best=True)

    def _modules(self) -> dict[str, nn.Module]:
        named = self._model.named_modules() if isinstance(self._model, nn.Module) else ()
        return {unwrapped(name): module for name, module in named}

    def _own_objects(self) -> dict[str, Stateful]:
        own: dict[str, Stateful] = {}
        own |= {f"python/optimizer/{i}": each for i, each in enumerate(self._optimizers)}
        own |= {f"python/scheduler/{i}": each for i, each in enumerate(self._schedulers)}
        if self._optimizers:
            own["python/generators"] = self._generators
        if any(map(transient_buffers, self._transients.modules.values())):
            own["python/transient_buffers"] = self._transients
        for name, module in self._modules().items():
            if type(module).get_extra_state is not nn.Module.get_extra_state:
                own[f"python/extra_state/{name}"] = _ExtraState(module)
        return own

    def _prepare(self, *, with_state: bool) -> None:
        # FSDP2 may have replaced its tensors since, by ones that the core cannot read.
        model = as_model(self._model)
        named = model.named_parameters() if isinstance(model, nn.Module) else enumerate(model)
        self._names.update({tensor: unwrapped(str(name)) for name, tensor in named})
        for optimizer in self._optimizers:
            optimizer.give_to_core(with_state=with_state)

    def _release(self) -> None:
        """Lets go of the copies of state that a call has made."""
        for optimizer in self._optimizers:
            optimizer.give_to_core(with_state=False)
        for part in *self._optimizers, *self._schedulers, self._generators, self._transients:
            part.loaded = None

    def _save(
        self, position: Progress, values: Mapping[str, Any] | None, in_background: bool
    ) -> Path | None:
        progress = vars(position) | {"values": flatten(values or {})}
        try:
            self._prepare(with_state=True)
            steps = [scheduler.steps for scheduler in self._schedulers]
            return self._core.save(progress, steps, in_background, "")
        finally:
            self._release()

    def _resume(self, *, best: bool) -> Progress | None:
        try:
            self._prepare(with_state=False)
            resumed = self._core.resume(best, "")
            if resumed is None:
                return None
            fields, counts = resumed
            for optimizer in self._optimizers:
                optimizer.commit()
            for scheduler, steps in zip(self._schedulers, counts, strict=True):
                scheduler.commit(steps)
            self._generators.commit()
            self._transients.commit(self._group.device)
            return Progress(values=unflatten(fields.pop("values")), **fields)
        finally:
            self._release()
