"""Writes _core.pyi from the signatures of the bindings.

Usage: make_stub.py FOLDER SITE   the folders that hold the built package, and PyTorch.
"""

import importlib
import sys
from types import ModuleType

import pybind11_stubgen

# pip's isolation of a build takes that folder off the path, even from PYTHONPATH.
sys.path.append(sys.argv[2])
importlib.import_module("torch.distributed")

# The real package would move the core's public classes to its own name.
package = sys.modules["lockstep"] = ModuleType("lockstep")
package.__path__ = [f"{sys.argv[1]}/lockstep"]
pybind11_stubgen.main(["lockstep._core", "--output-dir", sys.argv[1]])
