"""Fine-tunes a pretrained ResNet-18 on Fashion-MNIST. Only three lines are Lockstep's.

lockstep run -n 2 python prepared_resnet.py /usr/share/datasets/fashion-mnist tuned.safetensors
"""

import argparse
import gzip
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader, TensorDataset
from transformers import AutoModelForImageClassification

import lockstep

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder of Fashion-MNIST's four files")
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=128)
parser.add_argument("--samples", type=int, default=60_000)
parser.add_argument("--exact", action="store_true", help="float64")
flags = parser.parse_args()


def read(name: str, header: int) -> torch.Tensor:
    contents = bytearray(gzip.decompress((flags.data / f"train-{name}-ubyte.gz").read_bytes()))
    return torch.frombuffer(contents, dtype=torch.uint8, offset=header)


torch.manual_seed(1)
device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float64 if flags.exact else torch.float32
images, labels = read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()
data = TensorDataset(images[: flags.samples], labels[: flags.samples])
loader = DataLoader(data, flags.batch_size, shuffle=True)
model = AutoModelForImageClassification.from_pretrained(
    "microsoft/resnet-18", num_labels=10, ignore_mismatched_sizes=True
)
model.to(device, dtype).train()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
parallel, loader = lockstep.prepare(model, loader)

for _ in range(flags.epochs):
    for x, y in loader:
        optimizer.zero_grad()
        pixels = x.to(device, dtype).div(255).expand(-1, 3, -1, -1)
        loss = model(pixels, labels=y.to(device)).loss
        parallel.backward(loss)
        optimizer.step()
save_file(model.state_dict(), flags.output)
