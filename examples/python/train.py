"""Trains and scores a small model on generated data:  lockstep run -n 2 python train.py"""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lockstep

torch.manual_seed(0)  # Every rank makes the same data.
labels = torch.randint(4, (3001,))
inputs = 3 * torch.randn(4, 16)[labels] + torch.randn(3001, 16)
training = DataLoader(TensorDataset(inputs[:2000], labels[:2000]), batch_size=128, shuffle=True)
test = DataLoader(TensorDataset(inputs[2000:], labels[2000:]), batch_size=500)

model = nn.Sequential(
    nn.Linear(16, 32, bias=False), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 4)
).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
parallel, training, test = lockstep.prepare(model, training, test)

for _ in range(3):
    for x, y in training:
        optimizer.zero_grad()
        parallel.backward(nn.functional.cross_entropy(model(x), y))
        optimizer.step()

model.eval()
scores = lockstep.Classification(num_classes=4)
with torch.no_grad():
    for x, y in test:
        scores.update(model(x), y)
result = scores.compute(parallel.world)
if parallel.world.rank == 0:
    print(result)
