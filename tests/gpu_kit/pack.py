"""Packs a CUDA build's GPU tests and benchmarks with all that they load but PyTorch and glibc."""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
LIMIT_BYTES = 50_000_000
PROGRAMS = ["bin/lockstep", "bin/resnet", "libexec/lockstep/bench", "libexec/lockstep/probe"]
SCRIPTS = [
    "bench/gpu_scores.py",
    "bench/gpu_steps.py",
    "bench/offloaded.py",
    "bench/peer_resnet.py",
    "bench/protocol.py",
    "examples/python/train.py",
]
REPORT_FLAGS = ("--gtest_output", "--junit-xml")
# What the Python suite needs beside PyTorch. The machine's own come first.
PYTHON_PACKAGES = ["cloudpickle", "numpy", "psutil", "pytest", "tqdm", "typeguard"]
MPI_PROGRAMS = ["bin/mpirun", "bin/prte", "bin/prted", "bin/prterun"]
MPI_FOLDERS = ["lib/pmix", "share/openmpi", "share/pmix", "share/prte"]


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def list_suites(build: Path) -> list[dict[str, Any]]:
    """The short tests that a real GPU can run, with `{kit}` in place of the build folder."""
    listing = output_of(
        "ctest",
        "--test-dir",
        build,
        "--show-only=json-v1",
        "-L",
        "gpu",
        "-LE",
        "full|mock",
        "-R",
        "cuda",
    )
    suites = []
    for test in json.loads(listing)["tests"]:
        properties = {entry["name"]: entry["value"] for entry in test["properties"]}
        variables = dict(entry.split("=", 1) for entry in properties["ENVIRONMENT"])
        variables.pop("MOCK_CUDA_GPUS", None)
        variables.pop("PYTHONPATH", None)
        words = [word for word in test["command"] if not word.startswith(REPORT_FLAGS)]
        words = ["{python}" if word == sys.executable else word for word in words]
        command = [word.replace(str(build), "{kit}") for word in words]
        suites.append({"name": test["name"], "command": command, "variables": variables})
    return suites


def copy_binary(source: Path, target: Path, kit: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    output_of("strip", "--strip-unneeded", "-o", target, source)
    up = "../" * (len(target.relative_to(kit).parts) - 1)
    output_of("patchelf", "--force-rpath", "--set-rpath", f"$ORIGIN/{up}lib", target)


def fill(kit: Path, build: Path, prefix: Path, torch: Path, suites: list[dict[str, Any]]) -> None:
    in_kit = {word for suite in suites for word in suite["command"] if word.startswith("{kit}/")}
    ours = {*PROGRAMS, *(word.removeprefix("{kit}/") for word in in_kit)}
    ours |= {str(core.relative_to(build)) for core in build.glob("python/lockstep/*.so")}
    binaries = {name: build / name for name in ours} | {
        name: prefix / name for name in MPI_PROGRAMS
    }
    for name, path in re.findall(r"(\S+) => (\S+)", output_of("ldd", *binaries.values())):
        is_ours = any(Path(path).resolve().is_relative_to(folder) for folder in (build, prefix))
        if is_ours and not (torch / "lib" / name).exists():
            binaries[f"lib/{name}"] = Path(path)
    for name, source in binaries.items():
        copy_binary(source, kit / name, kit)
    for folder in MPI_FOLDERS:
        shutil.copytree(prefix / folder, kit / folder)
    shutil.copytree(build / "tests/data", kit / "tests/data")
    generated = shutil.ignore_patterns("*.so", "__pycache__", "*.cmake", "CMakeFiles")
    for source, target in (
        (build / "python", "python"),
        (ROOT / "tests/python", "tests/python"),
    ):
        shutil.copytree(source, kit / target, ignore=generated, dirs_exist_ok=True)
    install = "install", "--quiet", "--no-compile", "--root-user-action=ignore", "--target"
    output_of(sys.executable, "-m", "pip", *install, kit / "python-packages", *PYTHON_PACKAGES)
    # The trainers' suite needs it beside the machine's transformers. It would bring a PyTorch.
    output_of(
        sys.executable, "-m", "pip", *install, kit / "python-packages", "--no-deps", "accelerate"
    )
    for script in SCRIPTS:
        (kit / script).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / script, kit / script)
    shutil.copy(Path(__file__).with_name("run.py"), kit / "run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True)
    parser.add_argument("--prefix", type=Path, required=True, help="Open MPI and the C++ runtime")
    parser.add_argument("--torch", type=Path, required=True, help="the folder of PyTorch")
    parser.add_argument("--torch-version", required=True)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_args()

    suites = list_suites(options.build)
    commit = output_of("git", "-C", ROOT, "describe", "--always", "--dirty").strip()
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    manifest = {
        "commit": commit,
        "torch": options.torch_version,
        "python": python,
        "suites": suites,
    }
    options.output.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        kit = Path(scratch, "lockstep-gpu-kit")
        fill(kit, options.build.resolve(), options.prefix.resolve(), options.torch, suites)
        (kit / "manifest.json").write_text(json.dumps(manifest, indent=1))
        with tarfile.open(options.output, "w:xz", preset=2) as archive:
            archive.add(kit, kit.name)
    size = options.output.stat().st_size
    if size > LIMIT_BYTES:
        sys.exit(f"expected a kit of under {LIMIT_BYTES / 1e6:.0f} MB, got {size / 1e6:.0f} MB")
    print(f"{size / 1e6:.1f} MB. On the GPU machine:", file=sys.stderr)
    print(f"  tar -xf {options.output.name} && python3 {kit.name}/run", file=sys.stderr)
    print(options.output)


if __name__ == "__main__":
    main()
