"""Tells the core whether the batch that a program is working on is a filler.

Note [Fillers]
A *filler* is a copy of another rank's row, for a rank that has no row of a global batch. As a rule
the program works on the batch that a loader handed out last, so a `Loop` sets the core's *mark*
with each batch. But a program may fetch ahead, or score other data in the middle of a step. So a
prepared loader also *tags* its batches' tensors. While any filler's tensor is alive, the model's
`Watch` is *active*: a hook reads the tags of each forward pass's inputs, and overrides the mark.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from lockstep import _core
from lockstep._metrics import torchmetrics
from lockstep._support.nested import tensors_in

_TAG = "_lockstep_is_filler"
_REMEDY = "Give the loader drop_last=True, so that no rank needs a filler."

sampler_loops: list[SamplerLoop] = []
"""The loops over a `Sampler`'s epochs that are under way."""
_watches: weakref.WeakKeyDictionary[nn.Module, Watch] = weakref.WeakKeyDictionary()
_evaluated: weakref.WeakKeyDictionary[nn.Module, _core.FillerMark] = weakref.WeakKeyDictionary()


def is_filler() -> bool:
    """Whether this rank's batch is a filler, which a tally of your own should leave out.

    A filler is a copy of another rank's row. A loader hands one out when the global batch has too
    few rows for every rank, so that the same code runs on all of them. It adds nothing to
    gradients, synchronised batch norm, reported losses or metrics.

    >>> lockstep.is_filler()
    False
    """
    return _core.is_filler()


class Loop:
    """Marks the batches of one loop, until it is closed."""

    def __init__(self) -> None:
        self.is_filler = False
        self._mark = _core.FillerMark()
        self._unmute: Callable[[], None] | None = None
        self._hooks = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._mark.close()
        self._hooks.close()
        if self._unmute:
            self._unmute()

    def hand_out(self, batch: Any, is_filler: bool) -> None:
        self.is_filler = is_filler
        self._mark.set(is_filler)
        self._hooks.close()
        if is_filler and self._unmute is None:
            self._unmute = torchmetrics.mute_for_fillers()

    def watch_for_evaluation(self, model: nn.Module) -> None:
        """After a filler's backward pass, an evaluation within the loop has data of its own."""
        self._hooks.close()
        _evaluated[model] = self._mark
        self._hooks.callback(_evaluated.pop, model, None)
        self._hooks.enter_context(model.register_forward_pre_hook(_mark_unless_evaluating))


class SamplerLoop(Loop):
    """Also lets the check of optimizers know whether the ranks' shares are equal."""

    is_even = True

    def __enter__(self) -> Self:
        sampler_loops.append(self)
        return self

    def note_share(self, is_filler: bool, is_even: bool) -> None:
        self.is_even = is_even
        if is_filler or self.is_filler:
            self.hand_out(None, is_filler)
        else:
            self._mark.set(False)

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        sampler_loops.remove(self)


@_disable_dynamo
def _mark_unless_evaluating(model: nn.Module, args: Any) -> None:
    # A copy of the model has this hook too, and no mark.
    if mark := _evaluated.get(model):
        mark.set(model.training or torch.is_grad_enabled())


def count_sampler_pass(model: object) -> str:
    """Returns why a pass on batches of samplers cannot be trusted; nothing if it can."""
    with_filler = [loop for loop in sampler_loops if loop.is_filler]
    if with_filler and len(with_filler) < len(sampler_loops):
        return (
            "this rank has a filler from one sampler and real rows from another, so its loss could "
            "be of both. Give the samplers drop_last=True, so that no rank needs a filler."
        )
    if with_filler and isinstance(model, nn.Module):
        with_filler[-1].watch_for_evaluation(model)
    return ""


class WatchedLoop(Loop):
    """A loop whose batches a `Watch` follows to the model."""

    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self._watch = watch
        # The count of passes at which every real batch so far has had one.
        self.passes_due = watch.passes
        self.passes_at_filler = -1
        watch.loops.append(self)
        watch.awaits_loop = False

    def __exit__(self, *exception: object) -> None:
        super().__exit__()
        self._watch.loops.remove(self)
        self._watch.update()

    def hand_out(self, batch: Any, is_filler: bool) -> None:
        self.is_filler = is_filler
        self._mark.set(is_filler)
        self.passes_due += not is_filler
        for tensor in tensors_in(batch):
            setattr(tensor, _TAG, is_filler)
        if is_filler:
            self._watch.expect(batch, is_loops_first=self.passes_at_filler < 0)
            self.passes_at_filler = self._watch.passes
        elif self._watch.is_active:
            self._watch.update()


def _alive(tensors: list[weakref.ref[Tensor]]) -> list[weakref.ref[Tensor]]:
    return [tensor for tensor in tensors if tensor() is not None]


class Watch:
    """Follows the batches of a model's loaders to its forward and backward passes."""

    def __init__(self, model: nn.Module, *, has_loaders: bool) -> None:
        self.passes = 0
        self.loops: list[WatchedLoop] = []
        self.awaits_loop = has_loaders
        self._model = weakref.ref(model)
        # Removes the hook and unmutes torchmetrics. None while the watch is not active.
        self._active: contextlib.ExitStack | None = None
        self._override = _core.FillerMark()
        self._fillers: list[weakref.ref[Tensor]] = []
        # The newest filler's tensors, until a forward pass has had them.
        self._unused: list[weakref.ref[Tensor]] = []
        # The tensors of fillers that were still unused when the loop moved on.
        self._fetched_ahead: list[weakref.ref[Tensor]] = []
        # Whether the forward passes since the last batch or pass were on a filler; None if unknown.
        self._forwards: set[bool | None] = set()
        _watches[model] = self

    @property
    def is_active(self) -> bool:
        return self._active is not None

    def expect(self, filler: Any, *, is_loops_first: bool) -> None:
        self.update()
        was_active, end_override = self.is_active, self._override.close
        self._unused = [weakref.ref(each, lambda _: end_override()) for each in tensors_in(filler)]
        self._fillers += self._unused
        if self._active is None:
            self._active = contextlib.ExitStack()
            if (model := self._model()) is not None:
                hook = model.register_forward_pre_hook(_before_forward, with_kwargs=True)
                self._active.enter_context(hook)
        # A script may make new metrics for each loop.
        if is_loops_first or not was_active:
            self._active.callback(torchmetrics.mute_for_fillers())

    def update(self) -> None:
        """A loop has moved on."""
        self._override.close()
        self._forwards.clear()
        self._fillers = _alive(self._fillers)
        self._fetched_ahead, self._unused = _alive(self._fetched_ahead + self._unused), []
        if self._active and not self._fillers and not any(loop.is_filler for loop in self.loops):
            self._active.close()
            self._active = None

    def count_pass(self) -> str:
        """Returns why the pass cannot be trusted; nothing if it can."""
        self.passes += 1
        if self.awaits_loop:
            return (
                "expected a batch of a loader that prepare has returned, but no loop over one has "
                "begun. Write `parallel, loader = lockstep.prepare(model, loader)`, and loop over "
                "that loader."
            )
        if not self._forwards:
            return ""
        forwards, self._forwards = self._forwards, set()
        if None in forwards:
            return (
                "this rank has a filler and a real batch at hand, and the model's input is neither "
                f"one's tensor, so it could be from either. {_REMEDY}"
            )
        if len(forwards) > 1:
            return f"this rank's loss is of a filler and of a real batch at once. {_REMEDY}"
        return ""

    def see_forward(self, inputs: Any, is_training: bool) -> None:
        self._override.close()
        has_gradients = torch.is_grad_enabled()
        tensors = [each for tensor in tensors_in(inputs) for each in (tensor, tensor._base)]
        tags: set[bool | None] = {getattr(tensor, _TAG, None) for tensor in tensors} - {None}
        if tags:
            is_filler = True in tags
        else:
            # After the filler's backward pass, an evaluation has data of its own.
            awaits_pass = any(loop.passes_at_filler == self.passes for loop in self.loops)
            is_filler = _core.is_filler() and (has_gradients or is_training or awaits_pass)
            tags = {None if self._has_both_kinds() else is_filler}
        self._override.set(is_filler)
        if is_filler:
            self._unused = []
        if has_gradients:
            self._forwards |= tags

    def _has_both_kinds(self) -> bool:
        is_behind = any(loop.passes_due > self.passes for loop in self.loops)
        has_filler = any(loop.is_filler for loop in self.loops)
        # Without a loop, the program takes its batches from a store of its own, as `cycle` does.
        stored = self._fetched_ahead if self.loops else self._fillers
        return (is_behind and has_filler) or bool(_alive(stored))


@_disable_dynamo  # The public decorator would import the compiler along with Lockstep.
def _before_forward(model: nn.Module, args: Any, kwargs: Any) -> None:
    # A copy of the model has this hook too, and no watch.
    if watch := _watches.get(model):
        watch.see_forward((args, kwargs), model.training)
