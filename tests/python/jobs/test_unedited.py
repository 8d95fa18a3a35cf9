"""How a program on the torch.distributed back end starts and ends."""

import json
import os
import socket
import sys

import pytest

from processes import UNEDITED, on_ranks, run, torchrun

_, SCRIPT = UNEDITED


def test_it_needs_no_import_and_no_destroy():
    assert run(*on_ranks(2), *UNEDITED, "never_destroys") == ("sum 1\n", "")


@pytest.mark.full
def test_a_second_start_under_torchrun(port, tmp_path):
    assert run(*torchrun(port), SCRIPT, "starts_twice", tmp_path / "store")[0] == "sum 1\n" * 2


@pytest.mark.full
def test_ranks_that_the_program_spawns_may_come_late(port):
    assert run(*UNEDITED, "spawns", port, env=os.environ | {"LATENESS": "50"}) == ("sum 1\n", "")


def test_without_a_launcher_it_is_a_world_of_one():
    assert run(*UNEDITED, "never_destroys") == ("sum 0\n", "")


def test_the_store_of_one_machine_listens_on_loopback():
    assert run(*on_ranks(2), *UNEDITED, "listens")[0] == "0100007F\n"


@pytest.mark.full
def test_a_rank_that_is_written_into_the_script_is_explained():
    _, err = run(*on_ranks(2), *UNEDITED, "takes_itself_for_rank_0", status=1)
    assert "Remove rank and world_size from the call" in err


def test_a_lone_process_that_announces_two(port):
    announced = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "RANK": "0",
        "WORLD_SIZE": "2",
    }
    _, err = run(*UNEDITED, "is_alone", status=1, env=os.environ | announced)
    for seconds in 2, 4:
        assert f"waited {seconds} s for the rest of the 2 ranks that it announces" in err
    assert "init_process_group at unedited.py:" in err
    assert "lockstep run -n 2" in err


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (
            "ends_early",
            f"rank 1, on {socket.gethostname()}, has ended while rank 0 waits in all_reduce at "
            "unedited.py:",
        ),
        ("raises", "rank 1 failed: KeyError: 'missing' (raised at unedited.py:"),
        ("freezes", "it was last seen in barrier at unedited.py:"),
    ],
)
def test_faults_are_named(fault, message):
    assert message in run(*on_ranks(2), *UNEDITED, fault, status=1)[1]


@pytest.mark.full
@pytest.mark.parametrize(
    ("fault", "bottleneck", "slowest_rank"),
    [
        ("rank", "slow_rank", 1),
        ("rank, two optimizers", "slow_rank", 1),
        ("loader", "loader", None),
        ("link", "link", None),
        ("", "none", None),
    ],
)
def test_the_profile_names_the_bottleneck(fault, bottleneck, slowest_rank, tmp_path):
    script = SCRIPT.with_name("profiled.py")
    _, err = run(*on_ranks(2), "--profile", tmp_path, sys.executable, script, fault)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["bottleneck"], summary["slowest_rank"]) == (bottleneck, slowest_rank), err
    assert summary["steps"] == (25 if "two" in fault else 12)
