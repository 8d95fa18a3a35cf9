"""Jobs that end in some way. The argument names one."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import threading
import time

import torch
import torch.distributed as dist

import lockstep


def trains(world=None):
    world = world or lockstep.World()
    model = torch.nn.Linear(1, 1)
    parallel = lockstep.DataParallel(model, world)
    parallel.backward(model(torch.tensor([float(world.rank)])).sum(), 1)
    assert abs(model.weight.grad.item() - (world.size - 1) / 2) < 1e-6
    if world.rank == 0:
        print("trained on", world.size, flush=True)


def beside_a_process_group(rank=-1, **options):
    dist.init_process_group("gloo", rank=rank, **options)
    with lockstep.World() as world:
        assert (world.rank, world.size) == (dist.get_rank(), dist.get_world_size())
        trains(world)
        dist.barrier()
    dist.destroy_process_group()


def in_spawned_process(rank, path):
    beside_a_process_group(rank, world_size=2, init_method=f"file://{path}")


def spawns():
    torch.multiprocessing.spawn(in_spawned_process, (sys.argv[2],), nprocs=2)


def on_the_last_rank(fault, **options):
    world = lockstep.World(**options)
    world.barrier()
    if world.rank == world.size - 1:
        fault()
    world.barrier()


def raises():
    on_the_last_rank(lambda: {}["missing"])


def exits_with_3():
    on_the_last_rank(lambda: sys.exit(3))


def exits_with_0():
    on_the_last_rank(lambda: sys.exit(0))


def freezes():
    # The ranks may start further apart than the short timeout allows.
    lockstep.World().barrier()
    on_the_last_rank(lambda: time.sleep(8), timeout=2)


def mismatches():
    world = lockstep.World()
    world.all_reduce(torch.zeros(1 + world.rank))


def raises_in_evaluate():
    lockstep.evaluate(None, 2, lockstep.World(), lambda rows: 1 / (1 - int(rows)), print)


def ends_while_saving():
    world = lockstep.World()
    global checkpoints
    checkpoints = lockstep.Checkpoints(sys.argv[2], torch.nn.Linear(2000, 2000), world)
    checkpoints.save_async(step=1)


def is_interrupted():
    world = lockstep.World()
    if world.rank == 1:
        time.sleep(600)
    threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    try:
        lockstep.Sampler(1, world, global_batch_size=1)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
        sys.exit(5)


def is_asked_to_stop():
    world = lockstep.World()
    with lockstep.StopSignal(world) as stop:
        assert not stop.requested()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
        child.start()
        time.sleep(0.2)
        child.terminate()
        child.join()
        if world.rank == 1:
            signal.raise_signal(signal.SIGTERM)
        print("stop", stop.requested())


def fails_to_save():
    checkpoints = lockstep.Checkpoints(sys.argv[2], torch.nn.Linear(200, 200), lockstep.World())
    # As on a full disk.
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 16, 1 << 16))
    checkpoints.save_async(step=1)


def loads_until_it_is_stopped():
    """Its workers start before the signal is caught. A scheduler signals every process."""
    world = lockstep.World()
    loader = torch.utils.data.DataLoader(
        range(10**6), num_workers=1, multiprocessing_context=sys.argv[2]
    )
    batches = iter(loader)
    next(batches)
    with lockstep.StopSignal(world) as stop:
        for process in *multiprocessing.active_children(), multiprocessing.current_process():
            subprocess.run(f"kill -{sys.argv[3]} {process.pid}", shell=True, check=True)
        time.sleep(0.3)
        assert [int(next(batches)) for _ in range(9)] == list(range(1, 10))
        print("stop", stop.requested(), flush=True)


def saves_on_ctrl_c():
    world = lockstep.World()
    try:
        world.barrier()
        os.write(1, b"up\n")
        time.sleep(600)
    except KeyboardInterrupt:
        os.write(1, b"saved\n")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
