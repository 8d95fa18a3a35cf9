"""A plain DDP script with one fault planted, which the argument names. Sleep stands for compute."""

import sys
import time

import torch
import torch.distributed as dist

fault = sys.argv[1]
dist.init_process_group("lockstep")
model = torch.nn.Linear(4, 4)
parallel = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
second = torch.optim.SGD(model.parameters(), lr=0)


def collate(rows):
    time.sleep(0.06 if fault == "loader" else 0)
    return torch.ones(len(rows), model.in_features)


def slowly(_, bucket):
    for _ in range(8):
        dist.all_reduce(ballast, async_op=True)
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda f: f.value()[0])


if fault == "link":
    ballast = torch.zeros(16 << 20)
    parallel.register_comm_hook(None, slowly)
for batch in torch.utils.data.DataLoader(range(13), collate_fn=collate):
    time.sleep(0.12 if "rank" in fault and dist.get_rank() == 1 else 0.06)
    parallel(batch).sum().backward()
    optimizer.step()
    if "two optimizers" in fault:
        time.sleep(0.002 * (dist.get_rank() == 0))
        parallel(batch).sum().backward()
        second.step()
