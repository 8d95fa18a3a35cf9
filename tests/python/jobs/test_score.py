import contextlib
import copy
import json
import os
import resource
from pathlib import Path

import pytest

from coco_cases import evaluate, make_files
from processes import on_ranks, run, started


@pytest.mark.parametrize(
    ("written", "with_boxes", "scored", "flags"),
    [
        ("segm", False, "segm", []),
        ("segm", True, "segm", []),
        ("bbox", False, "segm", []),
        ("segm", False, "bbox", ["--max-detections", "2,2,100"]),
        ("keypoints", False, "keypoints", []),
        ("keypoints", True, "keypoints", []),
        ("keypoints", False, "bbox", []),
    ],
)
def test_files_score_as_in_pycocotools(written, with_boxes, scored, flags, tmp_path):
    files = make_files(written, with_boxes)
    paths = tmp_path / "truth.json", tmp_path / "results.json"
    for path, contents in zip(paths, files, strict=True):
        path.write_text(json.dumps(contents))
    command = "lockstep", "score", "coco", *flags, *paths, "--iou-type", scored, "--json"
    out, _ = run(*on_ranks(2), *command)
    expected = evaluate(*files, scored, [2, 2, 100] if flags else None).stats
    assert json.loads(out)["stats"] == pytest.approx(expected, abs=1e-12)


def score_with_tables(folder, rename=str):
    """The results number their images and categories in reverse, and list them last."""
    truth, found = make_files("bbox", False)
    for image in truth["images"]:
        image["file_name"] = f"{image['id']}.jpg"
    for category in truth["categories"]:
        category["name"] = f"kind {category['id']}"
    results = {"annotations": copy.deepcopy(found)}
    for table, member, name in (
        ("images", "image_id", "file_name"),
        ("categories", "category_id", "name"),
    ):
        ids = [entry["id"] for entry in truth[table]]
        new = dict(zip(ids, reversed(ids), strict=True))
        results[table] = [
            {"id": new[each["id"]], name: rename(each[name])} for each in truth[table]
        ]
        for detection in results["annotations"]:
            detection[member] = new.get(detection[member], detection[member])
    paths = folder / "truth.json", folder / "results.json"
    for path, contents in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(contents))
    out, err = run("lockstep", "score", "coco", *paths, "--json", status=None)
    return out and json.loads(out)["stats"], err, evaluate(truth, found, "bbox", None).stats


def test_results_with_tables_of_their_own_are_matched_by_name(tmp_path):
    stats, err, expected = score_with_tables(tmp_path)
    assert stats == pytest.approx(expected, abs=1e-12), err
    assert "whose name the ground truth has" in score_with_tables(tmp_path, str.upper)[1]


def score_named(folder, true_names, names, category="car"):
    """Each image has a box of its own, and the results find it in the image of the same place."""

    def file_of(names, ids, category, category_id):
        return {
            "images": [{"id": id, "file_name": name} for id, name in zip(ids, names, strict=True)],
            "categories": [{"id": category_id, "name": category}],
            "annotations": [
                {"id": id, "image_id": id, "category_id": category_id, "score": 1}
                | {"bbox": [50 * place, 0, 40, 40]}
                for place, id in enumerate(ids)
            ],
        }

    truth = file_of(true_names, range(1, len(true_names) + 1), "car", 1)
    results = file_of(names, range(len(names), 0, -1), category, 2)
    paths = folder / "truth.json", folder / "results.json"
    for path, contents in zip(paths, (truth, results), strict=True):
        path.write_text(json.dumps(contents))
    out, err = run("lockstep", "score", "coco", *paths, "--json", status=None)
    return out and json.loads(out)["stats"][0], err


def test_frames_of_one_name_are_told_apart_by_their_folders(tmp_path):
    frames = ["a/1.jpg", "b/1.jpg"]
    assert score_named(tmp_path, frames, ["/data/a/1.jpg", r"D:\b\1.jpg"])[0] == pytest.approx(1)
    assert score_named(tmp_path, ["x/1.jpg", "x/2.jpg"], ["1.jpg", "y/2.jpg"])[0] == pytest.approx(
        1
    )
    assert "got 'b/1.jpg', where another name fits" in score_named(tmp_path, frames[:1], frames)[1]
    unknown = ["c/1.jpg", "2.jpg", "3.jpg"]
    assert "which fits 2 of its names" in score_named(tmp_path, frames, unknown)[1]


def test_a_category_is_no_path(tmp_path):
    precision, err = score_named(tmp_path, ["1.jpg"], ["1.jpg"], "toy/car")
    assert precision == 0 and "left out" in err


def test_scores_that_cannot_be_written_are_an_error(tmp_path):
    (tmp_path / "tags").write_text("Ada B-PER B-PER\n")
    command = 'lockstep score conll "$0" >/dev/full'
    assert "cannot write the scores" in run("sh", "-c", command, tmp_path / "tags", status=1)[1]


@pytest.mark.parametrize(
    ("kind", "line"), [("conll", "a O O\n"), ("coco", '{"image_id": 1, "score": 1},\n')]
)
def test_a_file_that_does_not_fit_in_memory_is_named(kind, line, tmp_path):
    path = tmp_path / "large"
    path.write_text("[" * (kind == "coco") + line * (60_000_000 // len(line)))
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with started("lockstep", "score", kind, pipe, *[path] * (kind == "coco")) as scoring:
        # It has loaded its libraries once it opens the pipe.
        with open(pipe, "wb") as writer, contextlib.suppress(BrokenPipeError):
            pages = int(Path(f"/proc/{scoring.pid}/statm").read_text().split()[0])
            limit = pages * resource.getpagesize() + (250 << 20)
            resource.prlimit(scoring.pid, resource.RLIMIT_AS, (limit, limit))
            writer.write(path.read_bytes())
        assert "do not fit in memory" in scoring.communicate(timeout=60)[1]
