"""Writes _core.pyi from the signatures of the bindings.

Usage: make_stub.py FOLDER   the one that holds the built package.
"""

import sys
from types import ModuleType

import pybind11_stubgen
import torch.distributed  # noqa: F401

# The real package would move the core's public classes to its own name.
package = sys.modules["lockstep"] = ModuleType("lockstep")
package.__path__ = [f"{sys.argv[1]}/lockstep"]
pybind11_stubgen.main(["lockstep._core", "--output-dir", sys.argv[1]])
