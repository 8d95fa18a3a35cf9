"""COCO's mean average precision, for torchmetrics' lists of dicts."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from torch import Tensor

from lockstep import _core
from lockstep._arguments import Array
from lockstep._errors import refusing, type_name
from lockstep._metrics import CoreMetric


class BoxFormat(StrEnum):
    """Two corners; the top left corner and the size; or the centre and the size. In pixels."""

    xyxy = "xyxy"
    xywh = "xywh"
    cxcywh = "cxcywh"


_PREDICTED = ("boxes", "scores", "labels")
_TRUE = ("boxes", "labels", "iscrowd", "area")

_last_tick = 0


def _fresh_id() -> int:
    """Ascending in rank and then in time, so unlike those of other ranks and of a resumed run."""
    global _last_tick
    _last_tick = max(_last_tick + 1, time.time_ns() // 4000)
    return _core.process_rank() << 50 | _last_tick


class Detection(CoreMetric[_core.DetectionResult]):
    """COCO's mean average precision and recall for boxes. It keeps 32 bytes a detection.

    >>> box = torch.tensor([[10.0, 10.0, 50.0, 50.0]])
    >>> scores = lockstep.Detection()
    >>> scores.update(
    ...     [{"boxes": box, "scores": torch.tensor([0.9]), "labels": torch.tensor([3])}],
    ...     [{"boxes": box, "labels": torch.tensor([3]), "image_id": 17}],
    ... )
    >>> round(scores.compute(world).ap, 6)
    1.0

    Args:
        box_format: A member of `BoxFormat`, or its name.
        max_detections: How many of an image's best detections of a category count, ascending.
        categories: The names of the categories by id. With them, any other label is an error.
    """

    def __init__(
        self,
        *,
        box_format: str = BoxFormat.xyxy,
        max_detections: Sequence[int] = (1, 10, 100),
        categories: Mapping[int, str] | None = None,
    ) -> None:
        with refusing(None, "Detection"):
            super().__init__(_core.Detection(box_format, max_detections, dict(categories or {})))

    def update(
        self,
        predictions: Sequence[Mapping[str, Any]],
        targets: Sequence[Mapping[str, Any]],
        image_ids: Array | None = None,
    ) -> None:
        """Scores whole images, each with one dict in both lists. Waits for the device.

        A prediction has "boxes", "scores" and "labels". A target has "boxes" and "labels", and may
        have "iscrowd", "area" and "image_id". Give ids, there or in `image_ids`: an image that
        comes again, as a sampler's padding does, then counts once, and equal scores rank by id.
        Without them every image counts, and equal scores rank by rank and then by arrival.
        """
        state = self.state
        if isinstance(predictions, Mapping) or isinstance(targets, Mapping):
            state.refuse(
                "expected a list with a dict for each image, got a dict. Put it in a list."
            )
        ids = None if image_ids is None else state.tensor(image_ids, "image_ids").flatten().tolist()
        if len(predictions) != len(targets) or (ids is not None and len(ids) != len(targets)):
            found = f"{len(predictions)} predictions" + (f" and {len(ids)} ids" if ids else "")
            state.refuse(
                f"expected as many as the {len(targets)} targets, got {found}. Pass one each."
            )
        images = []
        for number, (found_boxes, truth) in enumerate(zip(predictions, targets, strict=True)):
            detected = self._tensors(found_boxes, _PREDICTED, _PREDICTED)
            true = self._tensors(truth, _TRUE, _TRUE[:2])
            image_id = truth.get("image_id") if ids is None else ids[number]
            images.append((self._id_of(image_id), detected, true))
        self._core.update(images)

    def _id_of(self, image_id: Array | None) -> int:
        if image_id is None:
            return _fresh_id()
        if isinstance(image_id, int):
            return image_id
        tensor = self.state.tensor(image_id, "image_id")
        if tensor.numel() != 1 or tensor.is_floating_point():
            self.state.refuse(
                f"expected one integer as the image's id, got {image_id}. Number them."
            )
        return int(tensor.item())

    def _tensors(
        self, image: Mapping[str, Any], keys: tuple[str, ...], needed: tuple[str, ...]
    ) -> list[Tensor | None]:
        try:
            values = [image[key] if key in needed else image.get(key) for key in keys]
        except (KeyError, TypeError, IndexError):
            found = f"the keys {list(image)}" if isinstance(image, Mapping) else type_name(image)
            self.state.refuse(f"expected a dict with {list(needed)}, got {found}. Pass those.")
        for place, value in enumerate(values):
            if type(value) is not Tensor and value is not None:
                values[place] = self.state.tensor(value, keys[place])
        return values
