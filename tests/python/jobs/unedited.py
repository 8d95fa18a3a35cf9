"""Programs that know Lockstep only as the name of a back end. The argument names one."""

import datetime
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist


def sum_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        print("sum", int(total), flush=True)


def say(line):
    """In one write, so that the lines of two ranks do not mix."""
    os.write(1, f"{line}\n".encode())


def never_destroys():
    assert "lockstep" not in sys.modules
    dist.init_process_group("lockstep")
    sum_ranks()


def starts_twice():
    never_destroys()
    place = {"rank": dist.get_rank(), "world_size": dist.get_world_size()}
    dist.destroy_process_group()
    dist.init_process_group("lockstep", f"file://{sys.argv[2]}", **place)
    sum_ranks()
    dist.destroy_process_group()


def chooses_no_gpu():
    """It names its GPU and never sets it, as many programs do. Nor do its threads."""
    dist.init_process_group("lockstep")
    gpu = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 2).to(gpu), [gpu])
    model(torch.ones(1, 3, device=gpu)).sum().backward()
    data = model.module.bias.grad
    for call in (
        lambda: dist.barrier(dist.new_group(), async_op=True).wait(),
        lambda: dist.all_reduce(data, async_op=True).wait(),
        lambda: dist.send(data, 1) if gpu == 0 else dist.recv(data, 0),
    ):
        with ThreadPoolExecutor() as thread:
            thread.submit(call).result()
    say(f"{gpu} {list(filter(torch._C._cuda_hasPrimaryContext, range(2)))}")


def uses_the_first_gpu():
    before = torch.ones(1, device="cuda")
    dist.init_process_group("lockstep")
    dist.all_reduce(before)
    say(int(before + torch.ones(1, device="cuda")))


def listens():
    dist.init_process_group("lockstep")
    port = f":{int(os.environ['MASTER_PORT']):04X}"
    rows = [
        line.split()
        for path in Path("/proc/net").glob("tcp*")
        for line in path.read_text().splitlines()
    ]
    if dist.get_rank() == 0:
        print(
            *(row[1].removesuffix(port) for row in rows if row[1].endswith(port) and row[3] == "0A")
        )
    dist.barrier()


def takes_itself_for_rank_0():
    dist.init_process_group("lockstep", rank=0, world_size=2)


def in_spawned_process(rank, port):
    time.sleep(rank * float(os.environ.get("LATENESS", 0)))
    dist.init_process_group("lockstep", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
    sum_ranks()
    dist.destroy_process_group()


def spawns():
    torch.multiprocessing.spawn(in_spawned_process, (sys.argv[2],), nprocs=2)


def is_alone():
    dist.init_process_group("lockstep", timeout=datetime.timedelta(seconds=4))


def on_rank_1(fault, **options):
    dist.init_process_group("lockstep", **options)
    dist.barrier()
    if dist.get_rank() == 1:
        fault()
    sum_ranks()


def ends_early():
    on_rank_1(sys.exit)


def raises():
    on_rank_1(lambda: {}["missing"])


def freezes():
    on_rank_1(lambda: time.sleep(20), timeout=datetime.timedelta(seconds=6))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
