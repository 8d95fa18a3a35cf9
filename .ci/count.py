"""Ends a CI run with one line for all of it: `N passed, N failed, N skipped`.

A GoogleTest or pytest case counts once for each job that runs it, and any other test or step counts
as one. A case is skipped in the jobs that it does not apply to, such as those of another size. One
that is skipped in all of them has tested nothing, and counts as failed.
"""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree


def cases_in(report: Path) -> Iterator[tuple[str, str]]:
    if report.suffix == ".xml":
        for test in ElementTree.parse(report).iter("testcase"):
            tags = {child.tag for child in test}
            verdict = "skipped" if "skipped" in tags else "passed"
            name = f"{test.get('classname')}.{test.get('name')}"
            yield name, "failed" if tags & {"error", "failure"} else verdict
        return
    for suite in json.loads(report.read_text())["testsuites"]:
        for case in suite["testsuite"]:
            outcome = "skipped" if case["result"] == "SKIPPED" else "passed"
            yield f"{suite['name']}.{case['name']}", "failed" if "failures" in case else outcome


def outcomes_in(results: Path) -> Iterator[tuple[str, str]]:
    """The name and the outcome of all that one `./dev test` ran."""
    if not (results / "ctest.xml").exists():
        yield f"the tests of {results}, which did not run", "failed"
        return
    runs = (ElementTree.parse(path) for path in sorted(results.glob("ctest*.xml")))
    for test in (test for run in runs for test in run.iter("testcase")):
        name = test.attrib["name"]
        reports = (results / f"{name}.{kind}" for kind in ("json", "xml"))
        cases = [case for report in reports if report.exists() for case in cases_in(report)]
        yield from cases
        # A job can also fail outside its cases, or on a rank that writes no report.
        outcome = {"run": "passed", "fail": "failed"}.get(test.attrib["status"], "skipped")
        if not cases or (outcome != "passed" and all(seen != "failed" for _, seen in cases)):
            yield name, outcome


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="*", help="the tests/results of each build")
    parser.add_argument("--passed", action="append", default=[], help="a step that passed")
    parser.add_argument("--failed", action="append", default=[], help="a step that failed")
    parser.add_argument("--may-skip", default="(?!)", help="a pattern of the cases that may")
    options = parser.parse_args()

    outcomes = [outcome for folder in options.results for outcome in outcomes_in(folder)]
    outcomes += [(step, "passed") for step in options.passed]
    outcomes += [(step, "failed") for step in options.failed]
    ran = {name for name, outcome in outcomes if outcome != "skipped"}
    counts: Counter[str] = Counter()
    for name, outcome in outcomes:
        is_unexpected = name not in ran and not re.search(options.may_skip, name)
        if is_unexpected or outcome == "failed":
            print(f"ci: {'unexpected skip' if is_unexpected else 'failed'}: {name}")
        counts["failed" if is_unexpected else outcome] += 1
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    sys.exit(1 if counts["failed"] else 0)


if __name__ == "__main__":
    main()
