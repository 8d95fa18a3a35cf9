"""Writes the inputs that all contenders read:  inputs.py FOLDER"""

import sys
from pathlib import Path

from protocol import IMAGES, ROWS, SEGMENT_CLASSES, WORDS, Tensor, make_mlp, torch


def training() -> dict[str, Tensor]:
    most_ranks = 8
    return {
        **make_mlp().state_dict(),
        "inputs": torch.randn(most_ranks, ROWS, 784),
        "classes": torch.randint(10, (most_ranks, ROWS)),
    }


def detections() -> dict[str, Tensor]:
    """About 7 objects an image, as in COCO, and 100 detections, of which 30 are near an object."""

    def boxes(count: int) -> Tensor:
        return torch.cat(
            [torch.rand(IMAGES, count, 2) * 400, 8 + torch.rand(IMAGES, count, 2) ** 2 * 240], 2
        )

    true_boxes, true_labels = boxes(15), torch.randint(80, (IMAGES, 15))
    found_boxes, found_labels = boxes(100), torch.randint(80, (IMAGES, 100))
    near = true_boxes.repeat(1, 2, 1)
    jitter = torch.randn_like(near).clamp(-3, 3) * 0.07 * near[..., 2:].repeat(1, 1, 2)
    found_boxes[:, :30] = near + jitter
    found_labels[:, :30] = true_labels.repeat(1, 2)
    scores = torch.rand(IMAGES, 100) * 0.6
    scores[:, :7] += 0.4
    return {
        "true_boxes": true_boxes,
        "true_labels": true_labels,
        "true_counts": torch.randint(16, (IMAGES,)),
        "found_boxes": found_boxes,
        "found_labels": found_labels,
        "found_scores": scores,
        "found_counts": torch.full((IMAGES,), 100),
        "ragged_counts": torch.randint(101, (IMAGES,)),
    }


def logits() -> dict[str, Tensor]:
    coarse = torch.randn(4, SEGMENT_CLASSES, 16, 16)
    maps = torch.nn.functional.interpolate(coarse, 128, mode="bilinear")
    scores = torch.randn(16, 200, WORDS)
    is_right = torch.rand(16, 200) < 0.5
    return {
        "maps": maps,
        "masks": maps.argmax(1).repeat_interleave(4, 1).repeat_interleave(4, 2),
        "logits": scores,
        "words": torch.where(is_right, scores.argmax(2), torch.randint(WORDS, (16, 200))),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, tensor in (training() | detections() | logits()).items():
        tensor.numpy().tofile(Path(sys.argv[1]) / name)
