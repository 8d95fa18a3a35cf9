import pytest
import torch

import lockstep


def test_a_program_reads_its_profile(world):
    model = torch.nn.Linear(2, 2).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    world.profile()
    for _ in range(5):
        parallel.backward(model.weight.sum(), 1)
        model.weight.grad.cpu()
    profile = world.profile()
    assert profile.steps >= 3
    assert len(profile.ranks) == world.size
    assert sum(rank.arrives_last for rank in profile.ranks) == pytest.approx(1)
    assert profile.to_dict("time/")["time/waiting/0"] == profile.ranks[0].waiting
    assert str(profile).endswith(profile.advice)


def test_calls_show_in_pytorchs_profiler(world):
    model = torch.nn.Linear(2, 2).to(world.device)
    parallel = lockstep.DataParallel(model, world)
    with torch.autograd.profiler.profile(record_shapes=True) as profiler:
        world.all_gather(torch.ones(3))
        parallel.backward(model.weight.sum(), 1)
    names = {event.name for event in profiler.function_events}
    assert {"lockstep::all_gather", "lockstep::backward"} <= names
