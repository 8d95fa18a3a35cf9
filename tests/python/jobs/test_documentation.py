import ast
import doctest
import importlib
import inspect
import pkgutil
import re
import sys
from pathlib import Path

import numpy
import pytest
import torch

import lockstep
from processes import ROOT, on_ranks, run

MODULES = [
    "lockstep",
    *(each.name for each in pkgutil.iter_modules(lockstep.__path__, "lockstep.")),
]
PAGES = [ROOT / "README.md", ROOT / "docs/python.md"]
TINY_CLASSIFIER = """
from transformers import BertConfig, BertForSequenceClassification
sizes = dict(vocab_size=30, hidden_size=12, num_hidden_layers=1, intermediate_size=12)
model = BertForSequenceClassification(BertConfig(**sizes, num_labels=10))
data = [{"input_ids": [1, row], "labels": row % 10} for row in range(21)]
"""


def examples_in(name):
    """By the source, since doctest's finder would pass over the classes that have been renamed."""
    module = importlib.import_module(name)
    if not module.__file__.endswith(".py"):
        return
    for node in ast.walk(ast.parse(inspect.getsource(module))):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            text = ast.get_docstring(node) or ""
            if ">>>" in text:
                yield pytest.param(text, id=getattr(node, "name", name))


@pytest.mark.parametrize("text", [example for name in MODULES for example in examples_in(name)])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_docstring_examples(text, tmp_path):
    names = {"lockstep": lockstep, "torch": torch, "world": lockstep.World(), "folder": tmp_path}
    results = doctest.DocTestRunner().run(
        doctest.DocTestParser().get_doctest(text, names, "", "", 0)
    )
    assert (results.failed, results.attempted > 0) == (0, True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_manuals_samples_run_in_their_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs, labels = torch.randn(300, 4), torch.randint(10, (300,))
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 10))
    names = {"model": model, "inputs": inputs, "labels": labels, "epoch": 0}
    before = model[1].weight.clone()
    for sample in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S):
        exec(sample, names)
    assert not model[1].weight.equal(before)


@pytest.mark.full
def test_the_samples_for_existing_scripts_run(tmp_path):
    page = (ROOT / "docs/from-pytorch.md").read_text()
    script = [TINY_CLASSIFIER, *re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)]
    run(*on_ranks(2), sys.executable, "-c", "\n".join(script), cwd=tmp_path)
    assert numpy.load(tmp_path / "logits.npy").shape == (21, 10)


def test_the_stub_names_only_what_the_core_has():
    stub = ast.parse(Path(lockstep.__file__).with_name("_core.pyi").read_text())
    for node in stub.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name != "Metric":
            bound = getattr(lockstep._core, node.name)
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef | ast.AnnAssign):
                    assert hasattr(bound, getattr(member, "name", None) or member.target.id)
