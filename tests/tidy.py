"""Runs clang-tidy on what a build compiles, with LibTorch parsed once, into a precompiled header.

Usage: tidy.py BUILD PREFIX [FILES...]   where PREFIX is the environment of the build's compiler.
"""

import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOOLS = Path(sys.executable).parent
HEADERS = "torch/torch.h", "fmt/ranges.h", "gmock/gmock.h", "nlohmann/json.hpp"


def can_share_header(file: str, command: str) -> bool:
    """The mock's driver and the files with flags of their own parse little of LibTorch."""
    has_own_flags = "-O3" in command or "-fopenmp" in command
    return "/csrc/api/include" in command and "/mock_cuda/" not in file and not has_own_flags


def precompile(build: Path, command: str, flags: list[str]) -> Path:
    """With the flags of a command, less the files that it ends with."""
    compiler, *words = shlex.split(command)[:-4]
    sysroot = subprocess.check_output([compiler, "-print-sysroot"], text=True).strip()
    toolchain = f"--gcc-toolchain={Path(compiler).parents[1]}", f"--sysroot={sysroot}"
    header, output = build / "libraries.h", build / "libraries.pch"
    header.write_text("".join(f"#include <{name}>\n" for name in HEADERS))
    clang = TOOLS / "clang", "--driver-mode=g++", "--no-default-config", *toolchain
    # The checks walk all that has been parsed, so the libraries' unused templates stay unparsed.
    templates = "-fdelayed-template-parsing", "-fpch-instantiate-templates", "-w"
    files = "-c", "-xc++-header", header, "-o", output
    subprocess.run([*clang, *words, *flags, *templates, *files], check=True)
    return output


def main(build: Path, prefix: str, wanted: list[str]) -> bool:
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = {entry["file"]: entry["command"] for entry in entries}
    # The environment's GCC looks into its prefix without being told.
    flags = [f"-isystem{prefix}/include", "-O0", "-fPIC", "-Wreserved-identifier"]
    model = next(command for file, command in commands.items() if "own_project" in file)
    shared = ["-include-pch", str(precompile(build, model, flags))]

    def is_clean(file: str) -> bool:
        own = flags + shared * can_share_header(file, commands[file])
        tidy = TOOLS / "clang-tidy", "--quiet", "-p", build, "--config-file=.clang-tidy"
        return (
            subprocess.run([*tidy, *(f"--extra-arg={flag}" for flag in own), file]).returncode == 0
        )

    files = [file for file in commands if not file.endswith("/tests/docs/samples.cpp")]
    files = [file for file in files if not wanted or any(name in file for name in wanted)]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return all(list(pool.map(is_clean, files)))


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), sys.argv[2], sys.argv[3:]))
