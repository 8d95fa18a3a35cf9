"""Runs Lockstep and its peers in turn, on the same work and cores, and compares them."""

import argparse
import math
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from chart import draw_chart
from contenders import Timing, output_of
from contests import HERE, Contest, Row, contests


def summarize(timings: list[Timing], unit: str) -> tuple[float, str]:
    """The median, and that with half the range."""
    seconds = [timing.seconds for timing in timings]
    median = statistics.median(seconds)
    scale = 1.0
    if unit == "s":
        scale, unit = (
            (1, "s") if median > 0.999 else (1e3, "ms") if median > 999e-6 else (1e6, "µs")
        )
    spread = (max(seconds) - min(seconds)) / 2 / (median or 1)
    figure = f"{median * scale:.3g}" if median < 1000 else f"{median:,.0f}"
    return median, f"{figure} {unit} ±{spread:3.0%}"


def hold(contest: Contest, turns: int) -> list[tuple[Row, float]]:
    """Prints the contest's rows, and returns their ratios."""
    timings: dict[str, list[Timing]] = defaultdict(list)
    for _ in range(turns):
        for contender in contest.contenders:
            for name, timing in contender().items():
                timings[name].append(timing)

    results = []
    for row in contest.rows:
        if row.work.startswith("C++") and row.ours not in timings:
            continue
        answers = timings[row.ours][0].answer, timings[row.theirs][0].answer
        if row.is_same_work and not math.isclose(*answers, rel_tol=1e-3):
            raise SystemExit(f"{row.work}: Lockstep says {answers[0]}, and {row.peer} {answers[1]}")
        ours, our_text = summarize(timings[row.ours], row.unit)
        theirs, their_text = summarize(timings[row.theirs], row.unit)
        ratio = theirs / ours if ours else math.inf if theirs else 1
        goal = f"{row.goal:7.2f}{'' if ratio >= row.goal else '  missed'}" if row.goal else ""
        line = f"{row.work:<50}{our_text:>22}  {row.peer:<24}{their_text:>22}{ratio:9.2f}{goal}"
        results.append((row, ratio, line))
    if contest.is_worst_first:
        results.sort(key=lambda result: (result[0].unit != "s", result[0].unit, result[1]))
    print(*(line for *_, line in results), sep="\n", flush=True)
    return [(row, ratio) for row, ratio, _ in results]


def beside_strongest_peers(ratios: list[tuple[Row, float]]) -> list[tuple[str, str, float]]:
    bars: dict[str, tuple[float, str]] = {}
    for row, ratio in ratios:
        if row.is_charted:
            bars[row.work] = min(bars.get(row.work, (math.inf, "")), (ratio, row.peer))
    return [(work, peer, ratio) for work, (ratio, peer) in bars.items()]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("contests", nargs="*", choices=contests(""), help="default: all of them")
    parser.add_argument("--turns", type=int, default=3, help="how often each contender runs")
    parser.add_argument("--chart", type=Path, help="where to draw the ratios, as SVG")
    options = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        output_of(sys.executable, HERE / "inputs.py", folder)
        print(f"{'work':<50}{'Lockstep':>22}  {'peer':<24}{'its time':>22}{'ratio':>9}{'goal':>7}")
        for name, contest in contests(folder).items():
            if name in options.contests or not options.contests:
                for script in contest.inputs:
                    output_of(sys.executable, HERE / script, folder)
                ratios += hold(contest, options.turns)
    if options.chart:
        options.chart.write_text(draw_chart(beside_strongest_peers(ratios)))


if __name__ == "__main__":
    main()
