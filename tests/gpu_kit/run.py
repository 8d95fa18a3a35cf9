#!/usr/bin/env python3
"""Runs Lockstep's GPU tests and benchmarks with this Python's PyTorch, and writes one report."""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

KIT = Path(__file__).resolve().parent
MANIFEST = json.loads((KIT / "manifest.json").read_text())
# What a slow part has to leave for each of those after it.
RESERVED_SECONDS = 10
DESCRIBE_TORCH = """
import json, torch
print(json.dumps([torch.__version__, torch.__path__[0], torch.cuda.device_count()]))
"""


class PartError(Exception):
    """Its text is for the report's summary."""


@dataclass
class Runner:
    """Runs commands under a deadline, and keeps what they print."""

    variables: dict[str, str]
    deadline: float
    log: str = ""

    def run(self, command: list[str], variables: dict[str, str] | None = None) -> str:
        # A file and not a pipe, which a process that is stuck in the driver would hold open.
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            process = subprocess.Popen(
                command,
                env=self.variables | (variables or {}),
                cwd=KIT / "tests/python",
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
            try:
                status = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                status = None
            finally:
                end(process)
            file.seek(0)
            output = file.read()
        self.log += f"$ {' '.join(command)}\n{output}\n"
        if status != 0:
            raise PartError("ended at its deadline" if status is None else f"exit status {status}")
        return output


def end(process: subprocess.Popen[bytes]) -> None:
    for number in signal.SIGTERM, signal.SIGKILL:
        if process.poll() is None:
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)


def run_doctor(runner: Runner) -> str:
    output = runner.run([f"{KIT}/bin/lockstep", "doctor", "--deadline", "60"])
    return next(line for line in output.splitlines() if "syncing 100M parameters" in line)


def run_suite(command: list[str], variables: dict[str, str], runner: Runner) -> str:
    words = [
        word.replace("{kit}", str(KIT)).replace("{python}", sys.executable) for word in command
    ]
    output = runner.run(words, variables | {"RC_PARAMS": "seed=1 max_success=25"})
    counts = re.findall(r"\[  (PASSED |SKIPPED) \] (\d+) tests?\.", output)
    counts = counts or [(kind, n) for n, kind in re.findall(r"(\d+) (passed|skipped)", output)]
    return ", ".join(f"{count} {kind.strip().lower()}" for kind, count in dict(counts).items())


def run_resnet(ranks: int, gpus: int, size: list[str], runner: Runner) -> str:
    launch = [f"{KIT}/bin/lockstep", "run", "-n", str(ranks)]
    variables = {}
    if ranks > gpus:
        # NCCL refuses two ranks on one GPU unless it takes them for two hosts.
        launch += ["--share-gpus", "sh", "-c", 'NCCL_HOSTID=$RANK exec "$@"', "-"]
        variables = {"LOCKSTEP_LINK": "sockets", "NCCL_SOCKET_IFNAME": "lo"}

    def measure(*program: str) -> tuple[float, float]:
        output = runner.run([*launch, *program, *size], variables)
        [(seconds, loss)] = re.findall(r"^resnet (\S+) (\S+)$", output, re.MULTILINE)
        return float(seconds), float(loss)

    ours, our_loss = measure(f"{KIT}/bin/resnet")
    theirs, their_loss = measure(sys.executable, f"{KIT}/bench/peer_resnet.py")
    if not math.isclose(our_loss, their_loss, rel_tol=0.01):
        raise PartError(f"the second step's loss is {our_loss}, and DDP's is {their_loss}")
    setup = f"{size[0]} images a rank, {size[1]} pixels wide"
    if ranks > gpus:
        setup += ", on one shared GPU"
    return f"{ours * 1e3:.1f} ms a step, DDP {theirs * 1e3:.1f} ms ({setup})"


def run_figures(script: str, ranks: int, arguments: list[str], runner: Runner) -> str:
    launch = [f"{KIT}/bin/lockstep", "run", "-n", str(ranks), "--share-gpus"]
    output = runner.run([*launch, sys.executable, f"{KIT}/bench/{script}", *arguments])
    return "".join(f"\n       {line}" for line in re.findall(r"^figure (.*)", output, re.MULTILINE))


def run_bench(runner: Runner) -> str:
    runner.run([f"{KIT}/bin/lockstep", "bench", "--min-bytes", "1M", "--max-bytes", "16M"])
    return "the bandwidths are in its output below"


def run_routes(gpus: int, size: str, runner: Runner) -> str:
    def measure(variables: dict[str, str]) -> dict[str, float]:
        flags = ["--op", "all_reduce", "--min-bytes", size, "--max-bytes", size, "--json"]
        output = runner.run([f"{KIT}/bin/lockstep", "bench", *flags], variables)
        [line] = re.findall(r'^{"rows".*', output, re.MULTILINE)
        row: dict[str, float] = json.loads(line)["rows"][0]
        return row

    staged = measure({"LOCKSTEP_LINK": "staging", "LOCKSTEP_SHARE_GPUS": "1"})
    # Without the doctor's verdict, which may prefer staging.
    nccl = (
        f"{measure({'XDG_CACHE_HOME': os.devnull})['us'] / 1e3:.1f} ms"
        if gpus > 1
        else "needs two GPUs"
    )
    return (
        f"all_reduce of {size}iB on two ranks: staging {staged['us'] / 1e3:.1f} ms, NCCL {nccl}, "
        f"a plain copy {staged['copy_us'] / 1e3:.1f} ms"
    )


def list_parts(gpus: int, is_mock: bool) -> dict[str, Callable[[Runner], str]]:
    parts: dict[str, Callable[[Runner], str]] = {"doctor": run_doctor}
    for suite in MANIFEST["suites"]:
        parts[suite["name"]] = partial(run_suite, suite["command"], suite["variables"])
    # The mock computes on the CPU.
    size = ["2", "64", "1"] if is_mock else ["32", "224", "20"]
    for ranks in [gpus] if gpus > 1 else [1, 2]:
        parts[f"resnet.{ranks}"] = partial(run_resnet, ranks, gpus, size)
    shrink = ["4"] if is_mock else []
    for ranks in sorted({1, gpus}):
        parts[f"steps.{ranks}"] = partial(run_figures, "gpu_steps.py", ranks, shrink)
    parts["offload"] = partial(run_figures, "offloaded.py", gpus, ["gpu", *shrink])
    if importlib.util.find_spec("torchmetrics"):
        parts["scores"] = partial(run_figures, "gpu_scores.py", 1, shrink)
    parts["routes"] = partial(run_routes, gpus, "8M" if is_mock else "256M")
    if gpus > 1:
        parts["bench"] = run_bench
    return parts


def variables_for(torch: Path, cache: str) -> dict[str, str]:
    """Makes the kit's programs find PyTorch, and each other."""
    libraries = [torch / "lib", *sorted(torch.parent.glob("nvidia/*/lib"))]
    inherited = filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {
        **os.environ,
        **dict.fromkeys(["OPAL_PREFIX", "PMIX_PREFIX", "PRTE_PREFIX"], str(KIT)),
        "OMPI_PRTERUN": f"{KIT}/bin/prterun",
        "PATH": f"{KIT}/bin:{os.environ.get('PATH', os.defpath)}",
        "LD_LIBRARY_PATH": ":".join([*inherited, *map(str, libraries)]),
        "PYTHONPATH": ":".join(
            [f"{KIT}/python", *filter(None, sys.path[1:]), f"{KIT}/python-packages"]
        ),
        # The doctor's verdict serves the later parts, and is not left on the machine.
        "XDG_CACHE_HOME": cache,
    }


class Report:
    """Is written anew after each part, so that it is there even if the run is cut short."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary: list[str] = []
        self.logs: list[str] = []
        self.failures = 0

    def note(self, line: str) -> None:
        print(line, flush=True)
        self.summary.append(line)
        self.path.write_text("\n".join(self.summary + self.logs) + "\n")

    def run(self, name: str, part: Callable[[Runner], str], runner: Runner) -> None:
        start = time.monotonic()
        try:
            verdict, detail = "ok", part(runner)
        except Exception as error:  # Whatever it is, the later parts are still worth running.
            verdict, detail = "FAIL", str(error) or repr(error)
            self.failures += 1
        self.logs.append(f"\n==== {name}\n{runner.log}")
        self.note(f"{verdict:<5}{name:<30}{time.monotonic() - start:4.0f} s  {detail}")


def find_torch(report: Report, deadline: float) -> tuple[Path, int]:
    """PyTorch's folder, and the number of GPUs that it sees. Exits if the kit cannot use them."""
    runner = Runner(dict(os.environ), deadline)
    with contextlib.suppress(OSError, PartError):
        runner.run(["nvidia-smi"])
    try:
        output = runner.run([sys.executable, "-c", DESCRIBE_TORCH])
        version, folder, gpus = json.loads(re.findall(r"^\[.*\]$", output, re.MULTILINE)[-1])
        if version.split("+")[0] != MANIFEST["torch"]:
            raise PartError(f"got {version}. Pack a kit with --torch for that")
        if gpus == 0:
            raise PartError("but it sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    except PartError as error:
        report.logs.append(runner.log)
        report.note(f"FAIL expected PyTorch {MANIFEST['torch']} in {sys.executable}: {error}.")
        sys.exit(2)
    report.logs.append(f"\n==== machine\n{runner.log}")
    python = platform.python_version()
    if not python.startswith(f"{MANIFEST['python']}."):
        report.note(f"The Python suite will fail: it needs Python {MANIFEST['python']}.")
    report.note(f"PyTorch {version}, Python {python}, {gpus} GPU(s), {platform.platform()}")
    return Path(folder), gpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", help="run only the parts whose names contain one of these"
    )
    parser.add_argument("--list", action="store_true", help="name the parts, and run none")
    parser.add_argument("--report", type=Path, default=Path("lockstep-gpu-report.txt"))
    parser.add_argument("--seconds", type=float, default=465, help="for the whole run")
    options = parser.parse_args()
    if options.list:
        print(*list_parts(2, is_mock=False), sep="\n")
        return

    start = time.monotonic()
    deadline = start + options.seconds
    report = Report(options.report)
    report.note(
        f"Lockstep's GPU kit of commit {MANIFEST['commit']}, {time.strftime('%Y-%m-%d %H:%M %Z')}"
    )
    torch, gpus = find_torch(report, deadline)
    is_mock = "/libcuda.so" in os.environ.get("LD_PRELOAD", "")
    if is_mock:
        report.note("THESE ARE MOCK GPUS. Nothing below is a GPU result.")
    parts = list_parts(gpus, is_mock)
    for wanted in options.parts:
        if not any(wanted in name for name in parts):
            parser.error(f"expected a part of {', '.join(parts)}; got '{wanted}'")
    names = [name for name in parts if any(wanted in name for wanted in options.parts or [""])]

    with tempfile.TemporaryDirectory() as cache:
        variables = variables_for(torch, cache)
        for done, name in enumerate(names, 1):
            now = time.monotonic()
            left = deadline - now - RESERVED_SECONDS * (len(names) - done)
            # One part that hangs takes no more than a quarter of the time from the others.
            seconds = left if len(names) == 1 else min(left, options.seconds / 4)
            report.run(name, parts[name], Runner(variables, now + seconds))
    passed = len(names) - report.failures
    report.note(
        f"{passed} parts passed and {report.failures} failed, in {time.monotonic() - start:.0f} s."
    )
    print(f"The report is {options.report}.")
    sys.exit(1 if report.failures else 0)


if __name__ == "__main__":
    main()
