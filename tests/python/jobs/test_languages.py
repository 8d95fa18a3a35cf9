import copy

import pytest
import torch
from torch import nn

import lockstep
from processes import on_ranks, run
from training import assert_same


class Run:
    """As in resume_in_cpp.cpp, but plain PyTorch does the training."""

    def __init__(self, folder):
        self.world = lockstep.World()
        self.model = nn.Sequential(nn.Linear(2, 3), nn.Tanh(), nn.BatchNorm1d(3)).double()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05, betas=(0.7, 0.9))
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 100)
        self.sampler = lockstep.Sampler(63, self.world, global_batch_size=7, shuffle=True, seed=2)
        self.seen = lockstep.Summary()
        parts = {
            "optimizers": [self.optimizer],
            "schedulers": [self.scheduler],
            "sampler": self.sampler,
        }
        self.checkpoints = lockstep.Checkpoints(
            folder, self.model, self.world, objects={"seen": self.seen}, **parts
        )

    def train(self, first, last):
        for rows in self.sampler.epoch(0)[first:last]:
            self.optimizer.zero_grad()
            self.model(
                torch.stack([rows.double().sin(), rows.double().cos()], 1)
            ).exp().mean().backward()
            self.optimizer.step()
            self.scheduler.step()
            self.seen.update(rows)
        return self.model


def test_a_run_goes_from_python_to_cpp_and_back(tmp_path, caplog):
    first = Run(tmp_path)
    first.train(0, 3)
    first.checkpoints.save(step=3, values={"notes": "é"})
    reference = copy.deepcopy(first.train(3, 9))
    del first

    assert (
        run(*on_ranks(2), "resume_in_cpp", tmp_path, 6)[1].replace(
            "lockstep: found no GPU; running on the CPU.\n", ""
        )
        == ""
    )
    last = Run(tmp_path)
    last.optimizer.param_groups[0].update(lr=1, betas=(0.1, 0.1))
    assert last.checkpoints.resume() == lockstep.Progress(6, values={"notes": "é", "writer": "C++"})
    assert last.scheduler.last_epoch == 6
    assert_same(last.train(6, 9), reference, 1e-9)
    assert last.seen.compute().sum == pytest.approx(sum(range(63)))
    assert not [message for message in caplog.messages if "resuming" in message]
