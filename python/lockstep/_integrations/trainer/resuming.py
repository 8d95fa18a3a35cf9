"""Keeps a resumed run from going on at another place in its data than where it was saved."""

from __future__ import annotations

import json
from pathlib import Path

from lockstep._support.errors import raise_locally

_FILE = "lockstep.json"


def note_global_batch(checkpoint: str, rows: int) -> None:
    Path(checkpoint, _FILE).write_text(json.dumps({"global_batch_size": rows}) + "\n")


def require_global_batch(checkpoint: str, rows: int, ranks: int) -> None:
    """transformers finds its place by the number of steps. Its own checkpoints lack the file."""
    file = Path(checkpoint, _FILE)
    saved = json.loads(file.read_bytes())["global_batch_size"] if file.exists() else rows
    if saved == rows:
        return
    remedy = (
        f"Make per_device_train_batch_size times gradient_accumulation_steps {saved // ranks}"
        if saved % ranks == 0
        else f"Use a number of ranks that divides {saved}"
    )
    raise_locally(
        "Trainer",
        f"expected the global batch of '{checkpoint}', {saved} samples, got {rows} on {ranks} "
        f"ranks, so a resume would lose some samples or repeat others. {remedy}, or pass "
        "ignore_data_skip=True to go on from the start of an epoch.",
    )
