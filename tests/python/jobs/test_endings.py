import signal

import pytest

from processes import PROGRAM, on_ranks, run, started


def test_an_uncaught_exception_is_printed_once_with_its_rank():
    _, err = run(*on_ranks(2), *PROGRAM, "raises", status=1)
    assert err.count("Traceback") == 1
    assert "lockstep: rank 1 failed: KeyError: 'missing' (raised at program.py:" in err


def test_an_error_of_all_ranks_is_printed_once():
    _, err = run(*on_ranks(2), *PROGRAM, "mismatches", status=1)
    assert err.count("lockstep.MismatchError: lockstep: ranks made different calls") == 1


@pytest.mark.full
def test_the_traceback_is_that_of_the_rank_that_raised():
    _, err = run(*on_ranks(2), *PROGRAM, "raises_in_evaluate", status=1)
    assert err.count("Traceback") == 1
    assert "rank 1 failed: ZeroDivisionError" in err


def test_sys_exit_gives_the_job_its_status():
    _, err = run(*on_ranks(2), *PROGRAM, "exits_with_3", status=3)
    assert "rank 1" in err
    assert "Traceback" not in err


@pytest.mark.full
def test_a_rank_that_ends_early_is_named():
    _, err = run(*on_ranks(2), *PROGRAM, "exits_with_0", status=1)
    assert err.count("rank 1 finished while rank 0 waits in barrier at program.py") == 1


@pytest.mark.full
def test_a_frozen_rank_is_named_with_its_last_line():
    _, err = run(*on_ranks(2), *PROGRAM, "freezes", status=1)
    assert "it was last seen in barrier at program.py" in err
    assert "a LongWait, the World's `timeout`" in err


def test_ctrl_c_ends_a_wait():
    assert run(*on_ranks(2), *PROGRAM, "is_interrupted", status=5)[0] == "interrupted\n"


@pytest.mark.full
def test_sigterm_reaches_all_ranks_in_one_call():
    assert run(*on_ranks(2), *PROGRAM, "is_asked_to_stop")[0] == "stop True\n" * 2


@pytest.mark.full
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_in_the_background_ends_before_the_process(ranks, tmp_path):
    run(*on_ranks(ranks), *PROGRAM, "ends_while_saving", tmp_path)
    assert (tmp_path / "step-00000001/manifest.json").exists()


def test_a_last_save_in_the_background_that_fails_fails_the_job(tmp_path):
    assert "was not saved" in run(*PROGRAM, "fails_to_save", tmp_path, status=1)[1]


@pytest.mark.parametrize(
    ("start", "name"),
    [
        ("fork", "TERM"),
        *(
            pytest.param(*each, marks=pytest.mark.full)
            for each in [("fork", "INT"), ("spawn", "TERM"), ("forkserver", "TERM")]
        ),
    ],
)
def test_a_loaders_workers_outlive_the_signal_to_stop(start, name):
    assert run(*PROGRAM, "loads_until_it_is_stopped", start, name)[0] == "stop True\n"


@pytest.mark.full
def test_ctrl_c_raises_a_keyboard_interrupt_on_every_rank():
    with started(*on_ranks(2), *PROGRAM, "saves_on_ctrl_c") as job:
        assert [job.stdout.readline() for _ in range(2)] == ["up\n"] * 2
        job.send_signal(signal.SIGINT)
        assert (job.stdout.read(), job.wait(60)) == ("saved\n" * 2, 130)
