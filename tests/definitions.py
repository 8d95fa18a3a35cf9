"""Checks that no two files define a type of one name in one namespace.

The linker would silently keep one copy of each template that both are used with, such as
std::vector's, and the other type would then be handled with the wrong size.

Usage: definitions.py FILE...   as clang-format leaves them.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

NAMESPACE = re.compile(r"namespace ?([\w:]*) \{$")
TYPE = re.compile(r"(?:class|struct|union|enum(?: class)?) (?:LOCKSTEP_API )?([\w:]+)[^;<]*[:{]")


def types_in(path: str) -> Iterator[str]:
    """The qualified names of the types that a file defines outside unnamed namespaces."""
    namespaces: list[str] = []
    for line in Path(path).read_text().splitlines():
        if opened := NAMESPACE.match(line):
            namespaces.append(opened[1])
        elif line.startswith("}  // namespace"):
            namespaces.pop()
        elif (defined := TYPE.match(line)) and all(namespaces):
            yield "::".join([*namespaces, defined[1]])


def faults_in(paths: list[str]) -> Iterator[str]:
    files = defaultdict(set)
    for path in paths:
        for name in types_in(path):
            files[name].add(path)
    for name, places in files.items():
        if len(places) > 1:
            yield f"{name} is defined in {' and '.join(sorted(places))}. Rename one."


if __name__ == "__main__":
    sys.exit("\n".join(faults_in(sys.argv[1:])) or None)
