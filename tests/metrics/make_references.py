"""Writes references.json: seeded random cases, and what the reference libraries say of them.

    pip install scikit-learn pycocotools seqeval
    python tests/metrics/make_references.py

Each case has its options, its inputs, and the keys of the result's JSON that it expects.
"""

import contextlib
import io
import json
import math
import random
import warnings
from collections.abc import Iterable, Iterator
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

# By name, so that type checking needs neither these libraries nor stubs for them.
np = import_module("numpy")
special = import_module("scipy.special")
sklearn_metrics = import_module("sklearn.metrics")
sklearn_calibration = import_module("sklearn.calibration")
seqeval_metrics = import_module("seqeval.metrics")
seqeval_scheme = import_module("seqeval.scheme")
coco = import_module("pycocotools.coco")
cocoeval = import_module("pycocotools.cocoeval")

Json = dict[str, Any]
IGNORED = -100
SCORES = ("precision", "recall", "f1")


def defined(score: float) -> float | None:
    return None if math.isnan(score) else float(score)


def named(prefix: str, scores: Iterable[float]) -> Json:
    """Names the first three of a precision, recall, F1 and support."""
    return {prefix + name: float(score) for name, score in zip(SCORES, scores, strict=False)}


def class_case(rng: random.Random, samples: int, classes: int) -> Json:
    """Coarse logits that often tie. The last class never occurs, and class 0 is only predicted."""
    labels = [rng.randrange(1, classes - 1) for _ in range(samples)]
    logits = [
        [rng.randint(-2, 2) + (c == label) for c in range(classes - 1)] + [-9] for label in labels
    ]
    labels = [IGNORED if i > 0 and rng.random() < 0.2 else x for i, x in enumerate(labels)]
    kept = np.array(labels) != IGNORED
    truth, scores = np.array(labels)[kept], np.array(logits, dtype=float)[kept]
    predicted, everything = scores.argmax(1), list(range(classes))

    def f1_scores(**options: object) -> list[Any]:
        return list(sklearn_metrics.precision_recall_fscore_support(truth, predicted, **options))

    classification: Json = {
        "samples": len(truth),
        "accuracy": sklearn_metrics.accuracy_score(truth, predicted),
        "top_k_accuracy": sklearn_metrics.top_k_accuracy_score(
            truth, scores, k=2, labels=everything
        ),
        "per_class": [
            named("", row) | {"support": int(row[3])}
            if c in {*truth, *predicted}
            else dict.fromkeys(SCORES)
            for c, row in enumerate(zip(*f1_scores(labels=everything), strict=True))
        ],
    }
    for average in ("micro", "macro", "weighted"):
        classification |= named(average + "_", f1_scores(average=average))

    matrix = sklearn_metrics.confusion_matrix(truth, predicted, labels=everything).tolist()
    probabilities = special.softmax(scores, axis=1)
    loss = sklearn_metrics.log_loss(truth, probabilities, labels=everything)
    confidence = probabilities.max(1)
    accuracies, confidences = sklearn_calibration.calibration_curve(
        truth == predicted, confidence, n_bins=7, pos_label=True
    )
    sizes = np.histogram(confidence, bins=7, range=(0, 1))[0]
    gaps = abs(accuracies - confidences)
    return {
        "classes": classes,
        "logits": logits,
        "labels": labels,
        "classification": classification,
        "confusion": {"per_label": [{f"as_{c}": n for c, n in enumerate(row)} for row in matrix]},
        "calibration": {
            "expected_error": np.average(gaps, weights=sizes[sizes > 0]),
            "maximum_error": gaps.max(),
        },
        "perplexity": {"tokens": len(truth), "loss": loss, "perplexity": math.exp(loss)},
    }


def ranking_case(rng: random.Random, samples: int, levels: int) -> Json:
    labels = [0, 1] + [rng.choice([0, 0, 1, IGNORED]) for _ in range(samples - 2)]
    scores = [rng.randrange(levels) + (label == 1) * rng.randrange(levels) for label in labels]
    kept = np.array(labels) != IGNORED
    arguments = np.array(labels)[kept], np.array(scores)[kept]
    expected = {
        "auroc": sklearn_metrics.roc_auc_score(*arguments),
        "average_precision": sklearn_metrics.average_precision_score(*arguments),
    }
    return {"scores": scores, "labels": labels, "expected": expected}


def summary_case(rng: random.Random, samples: int) -> Json:
    values = [round(rng.gauss(0, 10), 2) for _ in range(samples)]
    weights = [1] + [rng.choice([0, 0.5, 1, 7]) for _ in range(samples - 1)]
    kept = np.array(values)[np.array(weights) > 0]
    expected = {
        "mean": np.average(values, weights=weights),
        "sum": np.dot(values, weights),
        "min": kept.min(),
        "max": kept.max(),
    }
    return {"values": values, "weights": weights, "expected": expected}


def segmentation_case(rng: random.Random, images: int, ignored: int, reduce_labels: bool) -> Json:
    """Follows the definition of Hugging Face's mean_iou, with scikit-learn doing the counting."""
    classes, pixels = 6, 12
    choices = [0, 1, 2, 3, 255 if reduce_labels else ignored]
    labels = [[rng.choice(choices) for _ in range(pixels)] for _ in range(images)]
    predictions = [[rng.randrange(5) for _ in range(pixels)] for _ in range(images)]
    truth, predicted = np.ravel(labels), np.ravel(predictions)
    if reduce_labels:
        truth = np.where((truth == 0) | (truth == 255), 255, truth - 1)
    truth, predicted = truth[truth != ignored], predicted[truth != ignored]

    def per_class(score: str, present: set[int]) -> list[float]:
        function = getattr(sklearn_metrics, score)
        scores = function(truth, predicted, labels=list(range(classes)), average=None)
        return [scores[c] if c in present else math.nan for c in range(classes)]

    columns = {
        "iou": per_class("jaccard_score", {*truth, *predicted}),
        "dice": per_class("f1_score", {*truth, *predicted}),
        "accuracy": per_class("recall_score", {*truth}),
    }
    expected = {f"mean_{name}": np.nanmean(scores) for name, scores in columns.items()} | {
        "pixels": len(truth),
        "overall_accuracy": sklearn_metrics.accuracy_score(truth, predicted),
        "per_class": [{k: defined(v[c]) for k, v in columns.items()} for c in range(classes)],
    }
    return {
        "classes": classes,
        "ignore_index": ignored,
        "reduce_labels": reduce_labels,
        "predictions": predictions,
        "labels": labels,
        "expected": expected,
    }


def tagging_case(rng: random.Random, scheme: str, prefixes: str, sentences: int) -> Json:
    """Random tags, so most runs are ill formed. The type ORG never occurs."""
    tags = ["O"] + [f"{prefix}-{kind}" for kind in ("LOC", "PER", "ORG") for prefix in prefixes]
    used = [0, *range(1 + 2 * len(prefixes))]
    labels = [[rng.choice([*used, IGNORED]) for _ in range(10)] for _ in range(sentences)]
    predictions = [
        [x if x != IGNORED and rng.random() < 0.8 else rng.choice(used) for x in row]
        for row in labels
    ]

    def report(names: list[str], **options: object) -> Json:
        truth, predicted = (
            [
                [names[x] for x, label in zip(row, label_row, strict=True) if label != IGNORED]
                for row, label_row in zip(rows, labels, strict=True)
            ]
            for rows in (labels, predictions)
        )
        rows = seqeval_metrics.classification_report(truth, predicted, output_dict=True, **options)

        def scores(row: str, prefix: str = "") -> Json:
            return named(prefix, rows[row].values()) | {"support": int(rows[row]["support"])}

        per_type = [
            scores(kind) if kind in rows else dict.fromkeys(SCORES)
            for kind in ("LOC", "ORG", "PER")
        ]
        return (
            scores("macro avg", "macro_")
            | scores("weighted avg", "weighted_")
            | scores("micro avg")
            | {"accuracy": seqeval_metrics.accuracy_score(truth, predicted), "per_type": per_type}
        )

    # seqeval's lenient mode does not know the prefixes L and U.
    as_iobes = [{"L": "E", "U": "S"}.get(tag[0], tag[0]) + tag[1:] for tag in tags]
    return {
        "scheme": scheme,
        "tags": tags,
        "predictions": predictions,
        "labels": labels,
        "lenient": report(as_iobes),
        "strict": report(tags, mode="strict", scheme=getattr(seqeval_scheme, scheme)),
    }


def random_image(rng: random.Random, image_id: int) -> Json:
    """Boxes on a grid, so that IoUs tie and fall on thresholds, and areas on the ranges' ends."""

    def box() -> list[int]:
        sizes = [0, 16, 32, 32, 40, 64, 96, 96, 120]
        return [rng.randrange(0, 24, 8), rng.randrange(0, 24, 8), *rng.choices(sizes, k=2)]

    truth = [
        [*bbox, rng.choice([1, 7, 7, 90, 500]), int(rng.random() < 0.15), area]
        for bbox in (box() for _ in range(rng.choice([0, 1, 4, 8])))
        for area in [rng.choice([bbox[2] * bbox[3], bbox[2] * bbox[3] // 2, 1024])]
    ]
    near = [
        [*(max(0, x + rng.choice([0, 0, 0, 4, -8])) for x in row[:4]), row[4]]
        for row in truth
        for _ in range(rng.randrange(4))
        if row[4] != 500
    ]
    stray = [[*box(), rng.choice([1, 3, 7])] for _ in range(rng.choice([0, 0, 5]))]
    found = [[*row, rng.randrange(8) / 8] for row in near + stray]
    rng.shuffle(found)
    return {"id": image_id, "truth": truth, "found": found}


def coco_numbers(precision: object, recall: object) -> list[float | None]:
    """The 12 means of COCOeval's arrays. Its own summary assumes a last limit of 100."""
    ap, ar = np.asarray(precision)[..., -1], np.asarray(recall)
    parts = [ap[..., 0], ap[0, ..., 0], ap[5, ..., 0], *(ap[..., a] for a in (1, 2, 3))]
    parts += [*(ar[..., 0, m] for m in range(3)), *(ar[..., a, -1] for a in (1, 2, 3))]
    return [float(part[part > -1].mean()) if (part > -1).any() else None for part in parts]


def detection_case(rng: random.Random, count: int, limits: list[int]) -> Json:
    images = [random_image(rng, 2**40 + i) for i in rng.sample(range(1000), count)]
    objects = [
        {"image_id": image["id"], "bbox": row[:4], "category_id": row[4]}
        | {"iscrowd": row[5], "area": row[6]}
        for image in images
        for row in image["truth"]
    ]
    found = [
        {"image_id": image["id"], "bbox": row[:4], "category_id": row[4], "score": row[5]}
        for image in images
        for row in image["found"]
    ]
    categories = [1, 3, 7, 90, 500]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco.COCO()
        truth.dataset = {
            "info": {},
            "images": [{"id": image["id"]} for image in images],
            "categories": [{"id": category} for category in categories],
            "annotations": [row | {"id": i + 1} for i, row in enumerate(objects)],
        }
        truth.createIndex()
        evaluation = cocoeval.COCOeval(truth, truth.loadRes(found), "bbox")
        evaluation.params.maxDets = limits
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()

    precision, recall = evaluation.eval["precision"], evaluation.eval["recall"]
    overall = coco_numbers(precision, recall)
    assert limits[-1] != 100 or overall == [None if x == -1 else x for x in evaluation.stats]
    names = ["ap", "ap50", "ap75", "ap_small", "ap_medium", "ap_large"]
    names += [*(f"ar{limit}" for limit in limits), "ar_small", "ar_medium", "ar_large"]
    per_class = [
        {"class": str(category)} | dict(zip(names, numbers, strict=True))
        for k, category in enumerate(categories)
        if (numbers := coco_numbers(precision[:, :, k], recall[:, k]))[0] is not None
    ]
    expected = dict(zip(names, overall, strict=True)) | {"per_class": per_class}
    return {"max_detections": limits, "images": images, "expected": expected}


def all_cases(rng: random.Random) -> Iterator[tuple[str, list[Json]]]:
    # The smallest cases leave some of four ranks without data.
    yield "classes", [class_case(rng, n, c) for n, c in [(3, 4), (41, 5), (150, 8)]]
    yield "ranking", [ranking_case(rng, n, k) for n, k in [(2, 1), (3, 2), (90, 4), (200, 999)]]
    yield "summary", [summary_case(rng, n) for n in (1, 3, 50)]
    settings = [(1, 255, False), (7, 255, True), (9, -1, False), (5, 0, False)]
    yield "segmentation", [segmentation_case(rng, *setting) for setting in settings]
    schemes = {"IOB1": "IB", "IOB2": "IB", "IOE1": "IE", "IOE2": "IE"}
    schemes |= {"IOBES": "BIES", "BILOU": "BILU"}
    yield "tagging", [tagging_case(rng, *pair, n) for pair in schemes.items() for n in (3, 40)]
    sizes = [(3, [1, 10, 100]), (30, [1, 10, 100]), (30, [1, 2, 3])]
    yield "detection", [detection_case(rng, *size) for size in sizes]


def main() -> None:
    warnings.simplefilter("ignore")  # Absent classes are intended.
    libraries = ("scikit-learn", "pycocotools", "seqeval")
    sections = [f'"versions":{json.dumps({name: metadata.version(name) for name in libraries})}']
    for name, cases in all_cases(random.Random(1)):
        lines = (json.dumps(case, separators=(",", ":"), allow_nan=False) for case in cases)
        sections.append(f'"{name}":[\n' + ",\n".join(lines) + "]")
    Path(__file__).with_name("references.json").write_text("{" + ",\n".join(sections) + "}\n")


if __name__ == "__main__":
    main()
