"""Loops over a data set in which each sample counts once, and memory is bounded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from lockstep import _core
from lockstep._comm.group import Group
from lockstep._support.arguments import as_seed
from lockstep._support.rows import as_rows
from lockstep._support.sharded_models import sharded_modules
from lockstep._support.signatures import collective

Output = TypeVar("Output")


@dataclass(frozen=True)
class LoopResult:
    """How a loop went on this rank."""

    largest_forward_rows: int
    """The rows of the largest forward pass that succeeded."""
    retries: int
    """How often memory ran out, and the limit on rows was halved."""


@dataclass(frozen=True)
class Uncertainty:
    """What the draws say of some samples, as baal defines it, on the model's device."""

    mean: Tensor
    """`[rows, classes, ...]`: of each class's probability over the draws."""
    variance: Tensor
    """Likewise. It is biased."""
    entropy: Tensor
    """`[rows, ...]`: the entropy of `mean`, in nats."""
    bald: Tensor
    """`entropy`, less the draws' mean entropy: the part that comes from their disagreement."""
    margin: Tensor
    """The gap between the two largest of `mean`. Here, smaller is less certain."""


@contextlib.contextmanager
def _progress_bar(num_samples: int, is_shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives the function that moves the bar."""
    from tqdm.auto import tqdm  # In a notebook it looks for widgets, which takes time.

    with tqdm(desc="evaluating", total=num_samples, unit="sample", disable=not is_shown) as bar:
        yield lambda done: bar.update(done - bar.n)


@collective
def evaluate(
    model: nn.Module | None,
    num_samples: int,
    group: Group,
    forward: Callable[[Tensor], Output],
    consume: Callable[[Tensor, Output], object],
    *,
    max_rows: int = 256,
    balance: bool = True,
    check_replicas: bool = True,
    keep_step: bool = False,
    show_progress: bool = True,
    label: str = "",
) -> LoopResult:
    """Collective. Calls `consume(rows, forward(rows))` over this rank's share of the samples.

    `rows` is a 1-D int64 tensor on the CPU, never empty and never longer than `max_rows`. Both run
    without gradients and with the model in evaluation mode; each module's own mode is restored
    afterwards. Neither may make a collective call. If `forward` runs out of memory it is called
    again with half the rows, so it must have no effects but its result. Any other exception ends
    the loop on every rank. With `balance`, a rank that has finished takes over samples from one
    that is well behind. With `check_replicas`, ranks whose models differ are refused.

    With `keep_step`, which is on for a model that FSDP2 has sharded, `forward` may make collective
    calls. A rank that has finished then repeats sample 0 without consuming it, and nothing is tried
    again.

    >>> model, inputs, labels = torch.nn.Identity(), torch.eye(3), torch.tensor([0, 1, 0])
    >>> scores = lockstep.Classification(num_classes=3)
    >>> lockstep.evaluate(
    ...     model, 3, world,
    ...     lambda rows: model(inputs[rows]),
    ...     lambda rows, logits: scores.update(logits, labels[rows]),
    ...     max_rows=2,
    ... )
    LoopResult(largest_forward_rows=2, retries=0)
    """
    keep_step = keep_step or bool(sharded_modules(model))
    outputs: list[Output] = []

    def run_forward(rows: Tensor) -> None:
        outputs.clear()
        outputs.append(forward(as_rows(rows)))

    def run_consume(rows: Tensor) -> None:
        consume(as_rows(rows), outputs.pop())

    with _progress_bar(num_samples, show_progress and group.rank == 0) as move:
        callbacks = move, run_forward, run_consume
        return LoopResult(
            **_core.evaluate(model, num_samples, group._core, locals(), *callbacks, label)
        )


@collective
def mc_dropout(
    model: nn.Module | None,
    num_samples: int,
    group: Group,
    forward: Callable[[Tensor], Tensor],
    consume: Callable[[Tensor, Uncertainty], object],
    *,
    draws: int = 30,
    max_rows: int = 256,
    seed: int = 0,
    probabilities: bool = False,
    check_replicas: bool = True,
    keep_step: bool = False,
    show_progress: bool = True,
    label: str = "",
) -> LoopResult:
    """Collective. As `evaluate`, with each sample going through `forward` `draws` times.

    The model is in training mode but for its normalisation layers. `forward` returns logits, or
    `probabilities`, as `[rows, classes, ...]`. Where `max_rows` has room, draws are stacked, so
    `rows` may hold an index several times. Draws are folded as they come, and none is kept. `seed`
    and the rank pick the random stream; the program's own streams are left as they were.

    >>> model, inputs = torch.nn.Dropout(), torch.tensor([[9.0, 9.0], [0.0, 0.0]])
    >>> top = lockstep.TopSamples(k=1)
    >>> _ = lockstep.mc_dropout(
    ...     model, 2, world,
    ...     lambda rows: model(inputs[rows]),
    ...     lambda rows, uncertainty: top.update(rows, uncertainty.bald),
    ... )
    >>> top.compute(world).ids
    [0]
    """
    seed = as_seed(seed)
    keep_step = keep_step or bool(sharded_modules(model))

    def run_consume(rows: Tensor, fields: dict[str, Tensor]) -> None:
        consume(as_rows(rows), Uncertainty(**fields))

    with _progress_bar(num_samples, show_progress and group.rank == 0) as move:
        callbacks = move, lambda rows: forward(as_rows(rows)), run_consume
        return LoopResult(
            **_core.mc_dropout(model, num_samples, group._core, locals(), *callbacks, label)
        )
