import subprocess
import sys

import pytest

from processes import PROGRAM, ROOT, on_ranks, run, started, torchrun


def on_two_hosts(*command):
    out, err = run(ROOT / "tests/support/two_hosts.sh", *command, status=None)
    if err.startswith("skipped"):
        pytest.skip(err)
    return out, err


def test_under_torchrun_beside_a_process_group(port):
    assert run(*torchrun(port), PROGRAM[1], "beside_a_process_group")[0] == "trained on 2\n"


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--mpirun",)])
def test_under_lockstep_run_beside_a_process_group(flags):
    assert run(*on_ranks(2), *flags, *PROGRAM, "beside_a_process_group")[0] == "trained on 2\n"


@pytest.mark.full
def test_under_accelerate(port):
    pytest.importorskip("accelerate")
    launch = (
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes=2",
        f"--main_process_port={port}",
    )
    assert run(*launch, PROGRAM[1], "trains")[0] == "trained on 2\n"


@pytest.mark.full
def test_ranks_that_only_their_process_group_knows(tmp_path):
    assert run(*PROGRAM, "spawns", tmp_path / "store")[0] == "trained on 2\n"


@pytest.mark.full
def test_an_interactive_session_whose_cell_runs_twice():
    cell = "import lockstep; world = lockstep.World(); world.all_reduce(7)\n"
    with started(sys.executable, "-i", stdin=subprocess.PIPE) as session:
        out, _ = session.communicate(f"{cell}world.broadcast(1, root=1)\n{cell}", timeout=240)
    assert (out, session.returncode) == ("7\n7\n", 0)


def test_torchrun_on_two_hosts_uses_gloo():
    command = f"{sys.executable} -m torch.distributed.run --nnodes=2 --master-addr=192.0.2.1"
    variables = "CUDA_VISIBLE_DEVICES= PYTHONPATH=$PYTHONPATH"
    job = f"env {variables} {command} --node-rank=%d {PROGRAM[1]} trains"
    out, err = on_two_hosts(
        "sh", "-c", f"$ON_NODE_B node-b {job % 1} & {job % 0} && wait $! && echo ended"
    )
    assert out == "trained on 2\nended\n", err


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("mismatches", "rank 2: all_reduce(sum) of float32[3] at program.py"),
        ("raises", "Gloo lost a rank on another machine"),
        ("exits_with_0", "rank 2 finished while ranks 0-1 wait"),
        ("freezes", "rank 2, on node-b, is missing"),
    ],
)
def test_faults_on_two_hosts_are_named(fault, message):
    assert message in on_two_hosts(ROOT / "tests/python/on_two_hosts.sh", *PROGRAM, fault)[1]
