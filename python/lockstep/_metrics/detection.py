"""COCO's mean average precision, for torchmetrics' lists of dicts."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NoReturn

from torch import Tensor

from lockstep import _core
from lockstep._core import Mask
from lockstep._metrics.library import CoreMetric
from lockstep._support.arguments import Array
from lockstep._support.errors import ArgumentError, Error, type_name
from lockstep._support.signatures import checked


class BoxFormat(StrEnum):
    """Two corners; the top left corner and the size; or the centre and the size. In pixels."""

    xyxy = "xyxy"
    xywh = "xywh"
    cxcywh = "cxcywh"


class IouType(StrEnum):
    """What detections and objects are compared by: their boxes, masks or keypoints."""

    bbox = "bbox"
    segm = "segm"
    keypoints = "keypoints"


# The keys of an image's dict, in the order that the core takes. Keypoints and masks follow them.
_PREDICTED = ("boxes", "labels", "scores", "area")
_TRUE = ("boxes", "labels", "iscrowd", "area")
_COMPARED = {"bbox": "boxes", "segm": "masks", "keypoints": "keypoints"}

_last_tick = 0


def _fresh_id() -> int:
    """Ids ascend by rank and then by time, so no other rank or resumed run repeats one."""
    global _last_tick
    _last_tick = max(_last_tick + 1, time.time_ns() // 4000)
    return _core.process_rank() << 50 | _last_tick


class Detection(CoreMetric[_core.DetectionResult]):
    """COCO's mean average precision and recall for boxes, masks or keypoints.

    It keeps 32 bytes a detection.

    >>> box = torch.tensor([[10.0, 10.0, 50.0, 50.0]])
    >>> scores = lockstep.Detection()
    >>> scores.update(
    ...     [{"boxes": box, "scores": torch.tensor([0.9]), "labels": torch.tensor([3])}],
    ...     [{"boxes": box, "labels": torch.tensor([3]), "image_id": 17}],
    ... )
    >>> round(scores.compute(world).ap, 6)
    1.0

    Args:
        iou_type: A member of `IouType`, or its name.
        box_format: A member of `BoxFormat`, or its name.
        max_detections: How many of an image's best detections of a category count, ascending.
        categories: The names of the categories by id. With them, any other label is an error.
        max_poses: For keypoints, in place of `max_detections`.
        sigmas: For keypoints: how far off each may be. By default, those of COCO's 17.
    """

    @checked
    def __init__(
        self,
        *,
        iou_type: str = IouType.bbox,
        box_format: str = BoxFormat.xyxy,
        max_detections: Sequence[int] = (1, 10, 100),
        categories: Mapping[int, str] | None = None,
        max_poses: int = 20,
        sigmas: Sequence[float] | None = None,
    ) -> None:
        if len(max_detections) != 3:
            raise ArgumentError(f"expected three max_detections, got {max_detections}. Pass three.")
        super().__init__(_core.Detection(locals()))
        self._compared = _COMPARED[iou_type]

    def update(
        self,
        predictions: Sequence[Mapping[str, Any]],
        targets: Sequence[Mapping[str, Any]],
        image_ids: Array | None = None,
    ) -> None:
        """Scores whole images, each with one dict in both lists. Waits for the device.

        Both have "labels", and "boxes", "masks" or "keypoints". A prediction has "scores". A target
        may have "iscrowd", "area" and "image_id". Masks are bools or integers `[n, height, width]`,
        or a list of COCO's RLE dicts or of `Mask`. Keypoints are `[n, points, 3]`. Boxes that are
        left out are those around the masks or the keypoints.

        Give ids, in the targets or in `image_ids`: an image that comes again, as a sampler's
        padding does, then counts once, and equal scores rank by id. Without them every image
        counts, and equal scores rank by rank and then by arrival.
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
            detected = self._side(found_boxes, _PREDICTED)
            true = self._side(truth, _TRUE)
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

    def _side(
        self, image: Mapping[str, Any], keys: tuple[str, ...]
    ) -> tuple[list[Tensor | None], Sequence[Mask]]:
        try:
            values = [*map(image.get, keys), None, None]
        except AttributeError:
            self._refuse_keys(type_name(image), keys)
        encoded: Sequence[Mask] = ()
        if values[0] is None or self._compared != "boxes":
            shape = self._compared
            if shape == "boxes":
                shape = "masks" if "masks" in image else "keypoints"
            if (given := image.get(shape)) is None:
                self._refuse_keys(f"the keys {list(image)}", keys)
            if shape == "masks" and isinstance(given, list | tuple):
                encoded, given = self._masks(given)
            values[4 if shape == "keypoints" else 5] = given
        if values[1] is None or (values[2] is None and keys is _PREDICTED):
            self._refuse_keys(f"the keys {list(image)}", keys)
        for value in values:
            if value is not None and type(value) is not Tensor:
                names = *keys, "keypoints", "masks"
                return [
                    None if each is None else self.state.tensor(each, name)
                    for each, name in zip(values, names, strict=True)
                ], encoded
        return values, encoded

    def _refuse_keys(self, found: str, keys: tuple[str, ...]) -> NoReturn:
        needed = [self._compared, "labels", *(["scores"] if keys is _PREDICTED else [])]
        self.state.refuse(f"expected a dict with {needed}, got {found}. Pass those.")

    def _masks(self, masks: Sequence[Any]) -> tuple[list[Mask], Sequence[Any] | None]:
        """Returns the encoded masks and the arrays. An image has masks of only one kind."""
        if masks and all(getattr(mask, "ndim", 0) == 2 for mask in masks):
            return [], masks
        try:
            return [
                mask if isinstance(mask, Mask) else Mask.from_rle(mask["counts"], *mask["size"])
                for mask in masks
            ], None
        except Error as error:
            problem = error.cause
        except (KeyError, TypeError, IndexError):
            problem = (
                'expected each of the masks as a Mask or a dict with "size" and "counts", got '
                "something else. Pass polygons through Mask.from_polygons."
            )
        self.state.refuse(problem)
