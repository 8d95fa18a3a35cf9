"""`launch` in a real IPython kernel, on GPUs if there are any."""

import json
import os
import re
import signal
import time
from typing import NamedTuple

import psutil
import pytest

from processes import ROOT

manager = pytest.importorskip("jupyter_client.manager")

SLEEPER = """
def sleep():
    import os, time, tqdm
    world = lockstep.World()
    ranks = lockstep.gather_by_rank(world, os.getpid())
    for _ in tqdm.trange(1000, desc=f"started {ranks}", disable=world.rank > 0):
        time.sleep(1)
lockstep.launch(sleep, ranks=2)
"""


class Cell(NamedTuple):
    output: str
    error: str


class Kernel:
    def __init__(self, folder):
        self.manager, self.client = manager.start_new_kernel(cwd=folder)
        assert self.run("import lockstep, torch") == ("", "")

    def follow(self, until=None):
        """Until the cell ends, or has printed a pattern."""
        output = error = ""
        while not (until and re.search(until, output)):
            message = self.client.get_iopub_msg(timeout=240)
            content = message["content"]
            output += content.get("text", "")
            error += re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content.get("traceback", ())))
            is_ours = message["parent_header"].get("msg_id") == self.request
            if is_ours and content.get("execution_state") == "idle":
                break
        return Cell(output, error)

    def run(self, code, until=None):
        self.request = self.client.execute(code, stop_on_error=False)
        return self.follow(until)

    def start_sleepers(self):
        """The progress bar has to show while the cell runs."""
        assert self.run(SLEEPER, until=r"started \[\d+, \d+\]").error == ""
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    kernel = Kernel(tmp_path_factory.mktemp("notebook"))
    yield kernel
    kernel.manager.shutdown_kernel(now=True)


def assert_end(processes):
    assert len(processes) >= 3
    deadline = time.monotonic() + 30
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in processes):
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_the_example(kernel):
    cells = json.loads((ROOT / "examples/python/two_gpus.ipynb").read_text())["cells"]
    ran = [kernel.run("".join(cell["source"])) for cell in cells if cell["cell_type"] == "code"]
    assert [cell.error for cell in ran] == [""] * 4
    assert "syncing 100M parameters" in ran[0].output
    assert "rank 1 of 2" in ran[2].output and "5/5" in ran[2].output
    theirs, ours = (float(re.search(r"accuracy.*?([\d.]+)", cell.output)[1]) for cell in ran[2:])
    assert ours > 0.9 and theirs == pytest.approx(ours, abs=0.002)


def test_what_the_cells_define_travels_both_ways(kernel):
    cell = kernel.run("""
device = "cuda" if torch.cuda.is_available() else "cpu"
factor = 2
class Scaled(torch.nn.Linear):
    def forward(self, x):
        return factor * super().forward(x)
def adding(amount):
    def add(model):
        world = lockstep.World()
        assert model.weight.device == world.device
        model.bias.data.fill_(world.all_reduce(amount + world.rank))
        return model
    return add
back = lockstep.launch(adding(3), Scaled(1, 1).to(device), ranks=2)
factor = 10
print(type(back) is Scaled, back.weight.device, back(torch.zeros(1)).item())
""")
    assert cell.error == "" and cell.output.endswith("True cpu 70.0\n")


@pytest.mark.full
def test_sharded_weights_and_a_model_in_mixed_precision_come_back_whole(kernel):
    pytest.importorskip("accelerate")
    cell = kernel.run("""
def wrap(model, other):
    import accelerate, torch.distributed.fsdp
    torch.distributed.init_process_group("lockstep")
    half = "fp16" if torch.cuda.is_available() else "bf16"
    accelerator = accelerate.Accelerator(mixed_precision=half)
    other = accelerator.prepare_model(other, evaluation_mode=True)
    assert "forward" in vars(other)
    return torch.distributed.fsdp.fully_shard(model).state_dict(), other
model = torch.nn.Linear(2, 3)
weights, other = lockstep.launch(wrap, model, torch.nn.Identity(), ranks=2)
print(type(weights["weight"]).__name__, weights["weight"].equal(model.weight), other(5))
""")
    assert cell.error == "" and cell.output.endswith("Tensor True 5\n")


@pytest.mark.full
def test_a_model_that_came_back_is_in_mixed_precision_again_in_the_next_job(kernel):
    pytest.importorskip("accelerate")
    cell = kernel.run("""
class Probe(torch.nn.Module):
    def forward(self, device):
        return torch.is_autocast_enabled(device.type)
def prepare(model):
    import accelerate
    half = "fp16" if torch.cuda.is_available() else "bf16"
    accelerator = accelerate.Accelerator(mixed_precision=half)
    model = accelerator.prepare(model)
    return model, model(accelerator.device)
model, first = lockstep.launch(prepare, Probe(), ranks=1)
print(first, lockstep.launch(prepare, model, ranks=1)[1])
""")
    assert cell.error == "" and cell.output.endswith("True True\n")


def test_an_exception_has_its_rank_and_its_traceback(kernel):
    cell = kernel.run("""
class Mine(Exception): pass
def fail():
    world = lockstep.World()
    if world.rank == 1:
        raise Mine("no " + "data")
    world.barrier()
try:
    lockstep.launch(fail, ranks=2)
except Mine:
    print("caught")
    raise
""")
    assert "caught" in cell.output
    assert re.search(r'(?s)on rank 1:.*raise Mine\("no " \+ "data"\).*Mine: no data', cell.error)


@pytest.mark.parametrize(
    ("call", "culprit"),
    [("lambda: helper()", "`lock`, which `helper` uses,"), ("print, 1, [lock]", "argument 2")],
)
def test_what_cannot_travel_is_named(call, culprit, kernel):
    kernel.run(
        "import threading\nlock = threading.Lock()\ndef helper(): return [lock for _ in 'a']"
    )
    cell = kernel.run(f"lockstep.launch({call}, ranks=2)")
    assert cell.output == "" and f"but {culprit} cannot: cannot pickle" in cell.error


@pytest.mark.full
def test_a_rank_that_is_killed_is_named(kernel):
    cell = kernel.run("import os; lockstep.launch(lambda: os.kill(os.getpid(), 9))")
    assert re.search(r"Error: lockstep: rank \d, .* was killed.*out of memory", cell.error)


def test_an_interrupt_leaves_no_process(kernel):
    processes = kernel.start_sleepers()
    kernel.manager.interrupt_kernel()
    assert "KeyboardInterrupt" in kernel.follow().error
    assert_end(processes)


@pytest.mark.full
def test_the_kernels_death_leaves_no_process(kernel):
    processes = kernel.start_sleepers()
    os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
    assert_end(processes)
