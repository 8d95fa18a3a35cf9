"""resnet.cpp in PyTorch's DDP with SyncBatchNorm:  lockstep run peer_resnet.py ROWS SIDE STEPS"""

import os
import sys
import time

from protocol import Module, Tensor, dist, torch

nn = torch.nn


def conv_norm(channels: int, filters: int, kernel: int, stride: int = 1) -> Module:
    conv = nn.Conv2d(channels, filters, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters))


class Bottleneck(nn.Module):  # type: ignore[name-defined,misc]
    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.reduce = conv_norm(channels, width, 1)
        self.middle = conv_norm(width, width, 3, stride)
        self.expand = conv_norm(width, 4 * width, 1)
        projects = channels != 4 * width
        self.shortcut = conv_norm(channels, 4 * width, 1, stride) if projects else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.expand(self.middle(self.reduce(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def make_resnet50() -> Module:
    """Draws its weights in the order that resnet.cpp does, so that a seed gives the same ones."""
    layers = [conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    head = nn.Linear(2048, 1000)
    channels = 64
    for width, depth in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(depth):
            layers.append(Bottleneck(channels, width, 2 if block == 0 and width > 64 else 1))
            channels = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def main(rows: int, side: int, steps: int) -> None:
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(gpu)
    dist.init_process_group("nccl", device_id=gpu)
    torch.manual_seed(0)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(make_resnet50()).to(gpu)
    parallel = nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5, momentum=0.9, fused=True)
    torch.manual_seed(dist.get_rank())
    images = torch.randn(rows, 3, side, side).to(gpu)
    labels = torch.randint(1000, (rows,)).to(gpu)

    def train(count: int) -> float:
        for _ in range(count):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(parallel(images), labels)
            loss.backward()
            optimizer.step()
        return float(loss.item())

    second_loss = train(2)
    train(steps // 4 + 1)
    start = time.perf_counter()
    train(steps)
    if dist.get_rank() == 0:
        print("resnet", (time.perf_counter() - start) / steps, second_loss)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
