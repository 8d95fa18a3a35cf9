"""Which GPUs a program on the torch.distributed back end uses, when it sets none."""

import pytest
import torch

from processes import UNEDITED, on_ranks, run

pytestmark = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def lines_of(program, **options):
    out, _ = run(*on_ranks(2), *UNEDITED, program, **options)
    return sorted(out.splitlines())


def test_a_rank_opens_a_context_only_on_its_own_gpu():
    assert lines_of("chooses_no_gpu") == ["0 [0]", "1 [1]"]


def test_a_gpu_that_the_program_has_used_stays_current():
    # The mock fails a rank that has two contexts.
    assert lines_of("uses_the_first_gpu", status=None) == ["3", "3"]
