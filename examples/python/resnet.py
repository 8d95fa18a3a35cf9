"""Fine-tunes a pretrained ResNet-18 on Fashion-MNIST, and scores it. Run it again to resume.

lockstep run -n 2 python resnet.py /usr/share/datasets/fashion-mnist --checkpoints run
"""

import argparse
import gzip
from pathlib import Path

import torch
from transformers import AutoModelForImageClassification

import lockstep


def load(folder: Path, part: str, limit: int) -> tuple[torch.Tensor, torch.Tensor]:
    def read(name: str, header: int) -> torch.Tensor:
        contents = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(contents, dtype=torch.uint8, offset=header)

    return read("images-idx3", 16).view(-1, 1, 28, 28)[:limit], read("labels-idx1", 8)[:limit]


def make_model() -> torch.nn.Module:
    model: torch.nn.Module = AutoModelForImageClassification.from_pretrained(
        "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
    )
    return model.train()


def predict(model: torch.nn.Module, images: torch.Tensor) -> torch.Tensor:
    pixels = images.to(next(model.parameters())).div(255).expand(-1, 3, -1, -1)
    return torch.as_tensor(model(pixels).logits)


def main(flags: argparse.Namespace) -> None:
    world = lockstep.World()
    world.seed_per_rank(1)
    model = make_model().to(world.device, torch.float64 if flags.exact else torch.float32)
    lockstep.synchronize_batch_norm(model, world)
    parallel = lockstep.DataParallel(model, world)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images, labels = load(flags.data, "train", flags.samples)
    sampler = lockstep.Sampler(len(labels), world, global_batch_size=flags.batch_size, shuffle=True)
    checkpoints = lockstep.Checkpoints(flags.checkpoints, model, world, optimizers=[optimizer])

    for epoch in range((checkpoints.resume() or lockstep.Progress()).epoch, flags.epochs):
        for rows in sampler.epoch(epoch):
            optimizer.zero_grad()
            if len(rows):
                logits, truth = predict(model, images[rows]), labels[rows].to(world.device)
                parallel.backward(torch.nn.functional.cross_entropy(logits, truth), len(rows))
            else:
                parallel.idle()
            optimizer.step()
        checkpoints.save(step=(epoch + 1) * sampler.num_batches, epoch=epoch + 1)

    images, labels = load(flags.data, "t10k", flags.samples)
    scores = lockstep.Classification(num_classes=10)

    def consume(rows: torch.Tensor, logits: torch.Tensor) -> None:
        scores.update(logits, labels[rows])

    lockstep.evaluate(model, len(labels), world, lambda rows: predict(model, images[rows]), consume)
    result = scores.compute(world)
    if world.rank == 0:
        print(result)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's four files")
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--samples", type=int, default=60_000)
    parser.add_argument("--exact", action="store_true", help="float64")
    main(parser.parse_args())
