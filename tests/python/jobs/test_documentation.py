import ast
import doctest
import importlib
import inspect
import json
import os
import pkgutil
import re
import shlex
import sys
from pathlib import Path

import numpy
import pytest
import torch

import lockstep
from coco_cases import make_files
from processes import ROOT, on_ranks, run

MODULES = [
    "lockstep",
    *(each.name for each in pkgutil.walk_packages(lockstep.__path__, "lockstep.")),
]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
FOR_TRAINER = ROOT / "docs/trainer.md"
WHOLE_PROGRAM = "# A whole program"
# What docs/install.md says that fragments assume.
ASSUMED = """
import torch
import lockstep
torch.manual_seed(0)
inputs, labels = torch.randn(300, 4), torch.randint(10, (300,))
model = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Dropout(), torch.nn.Linear(4, 10))
"""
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


def samples_of(page, language="python"):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S))


def test_each_pages_python_samples_run_in_processes_of_their_own(tmp_path):
    for page in PAGES:
        if page != FOR_TRAINER and (samples := samples_of(page)):
            assert WHOLE_PROGRAM not in samples[1:], "Only a page's first sample can be whole."
            folder = tmp_path / page.stem
            folder.mkdir()
            start = "" if samples.startswith(WHOLE_PROGRAM) else ASSUMED
            (folder / "samples.py").write_text(start + samples)
    programs = sorted(tmp_path.glob("*/samples.py"))
    out, _ = run(sys.executable, ROOT / "tests/docs/run_on_two_ranks.py", *programs)
    assert re.search(r"^samples +300$", out, re.M)
    assert (tmp_path / "checkpoints/run/step-00000006").is_dir()


def test_the_cpp_samples_run_in_their_order(tmp_path):
    out, _ = run(*on_ranks(2), "manual_test", cwd=tmp_path)
    assert re.search(r"^samples +300$", out, re.M)
    assert (tmp_path / "run/step-00000006").is_dir()


def test_the_trainers_sample_runs_alone_in_a_file(tmp_path):
    run(*on_ranks(2), sys.executable, "-c", TINY_CLASSIFIER + samples_of(FOR_TRAINER), cwd=tmp_path)
    assert numpy.load(tmp_path / "logits.npy").shape == (21, 10)


def commands_for_one_machine():
    lines = [line for page in PAGES for line in samples_of(page, "sh").splitlines()]
    commands = {line.partition("#")[0].strip() for line in lines if "--hosts" not in line}
    return sorted(each for each in commands if re.match("(lockstep|torchrun|mpirun) ", each))


@pytest.mark.parametrize("command", commands_for_one_machine())
def test_the_manuals_commands_run(command, tmp_path):
    truth, results = make_files("segm")
    # In place of training, a program that starts quickly and prints once for the whole job.
    train = "import os; os.execlp('lockstep', 'lockstep', 'score', 'conll', 'tags.txt')"
    (tmp_path / "examples/python").mkdir(parents=True)
    for name, text in {
        "truth.json": json.dumps(truth),
        "results.json": json.dumps(results),
        "tags.txt": "Oslo B-LOC B-LOC\n",
        "train": f"#!{sys.executable}\n{train}",
        "train.py": train,
        "examples/python/train.py": train,
    }.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "train").chmod(0o755)
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    apart = {
        "XDG_CACHE_HOME": str(tmp_path),
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    out, _ = run(*shlex.split(command), cwd=tmp_path, env=os.environ | as_root | apart)
    assert len(re.findall(r"\btokens\b|^images|^Checks", out, re.M)) == 1


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT))
)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_stub_names_only_what_the_core_has():
    stub = ast.parse(Path(lockstep.__file__).with_name("_core.pyi").read_text())
    for node in stub.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            bound = getattr(lockstep._core, node.name)
            for member in node.body if isinstance(node, ast.ClassDef) else ():
                if isinstance(member, ast.FunctionDef | ast.AnnAssign):
                    assert hasattr(bound, getattr(member, "name", None) or member.target.id)
