"""What Lockstep raises."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NoReturn

from lockstep import _core

Kind = Literal["failure", "mismatch", "early_exit", "deadlock", "timeout", "backend"]


class Error(RuntimeError):
    """Its message names the operation, the rank, the cause and the remedy.

    A collective call that one rank gets wrong raises on every rank of its group, before any data
    moves, and the group stays usable. Where a rank's own code raised within such a call, that rank
    gets its exception back, and the others get this.

    >>> try:
    ...     world.broadcast(torch.zeros(2), root=7)
    ... except lockstep.Error as error:
    ...     error.kind, error.ranks
    ('failure', (0,))

    Attributes:
        kind: "failure" stands for a bad argument, or an exception in some rank's own code.
        ranks: The world ranks that the message starts with, or that exited early.
        call: "barrier at train.py:42"; empty if it is about no one call.
        cause: With the remedy.
        type: The type of the exception that those ranks' own code raised, if it did.
    """

    def __init__(
        self,
        message: str,
        *,
        kind: Kind = "failure",
        ranks: Sequence[int] = (),
        call: str = "",
        cause: str = "",
        type: str = "",
    ) -> None:
        super().__init__(message)
        self.kind = kind
        self.ranks = tuple(ranks)
        self.call = call
        self.cause = cause or message
        self.type = type


class MismatchError(Error):
    """The ranks of a group made different calls. The group stays usable."""


class CommunicationError(Error):
    """A rank did not arrive in time or never will, or NCCL, Gloo or MPI failed.

    The group refuses every later call.
    """


class ArgumentError(Error):
    """A bad argument that no other rank has heard of yet. See Note [Bad arguments]."""


def raise_locally(operation: str, cause: str) -> NoReturn:
    """Raises an `Error` on this rank, for a fault that no public call is there to report."""
    rank = _core.process_rank()
    message = f"lockstep: rank {rank}, in {operation}: {cause}"
    raise Error(message, ranks=[rank], call=operation, cause=cause)


def type_name(value: object) -> str:
    return "None" if value is None else f"a value of the type {type(value).__name__}"
