"""A DeepFM whose whole training step is one CUDA graph. Without a GPU the same step runs eagerly.

python examples/cuda_graph_deepfm.py
"""

import torch
from torch import nn
from torch.nn import functional

import fastfm
from fastfm.optim import Adam, clip_grad_norm_
from fastfm.selfcheck.planted import planted_clicks

BATCH = 512


class DeepFM(nn.Module):
    def __init__(self, field_sizes, dim=16):
        super().__init__()
        self.embedding = fastfm.nn.FieldEmbedding(field_sizes, dim, sparse=True)
        self.linear = fastfm.nn.FieldEmbedding(field_sizes, 1, sparse=True)
        self.mlp = nn.Sequential(nn.Linear(len(field_sizes) * dim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids):
        # Gathered once for both branches: the table gets one gradient, and torch has none to merge.
        x = self.embedding(ids).dense()
        return fastfm.fm(x, self.linear(ids)) + self.mlp(x.flatten(1)).squeeze(1)


def training_step(model, optimizer):
    def step(ids, labels):
        optimizer.zero_grad()
        loss = functional.binary_cross_entropy_with_logits(model(ids), labels)
        loss.backward()
        clip_grad_norm_(model.parameters(), 10)
        optimizer.step()
        return loss.detach()

    return step


def graphed(step):
    """`step`, run eagerly the first time, which compiles kernels and makes state, and replayed after that."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    inputs, loss = [], None

    def replay(*batch):
        nonlocal loss
        if inputs:
            for held, new in zip(inputs, batch, strict=True):
                held.copy_(new)
            graph.replay()
            return loss.clone()
        inputs.extend(each.clone() for each in batch)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            first = step(*inputs)
        with torch.cuda.graph(graph, stream=stream):  # records the step without running it
            loss = step(*inputs)
        return first

    return replay


def train(device, capture, steps=100):
    """The model, and the loss at each step."""
    torch.manual_seed(0)
    clicks = planted_clicks(steps * BATCH)
    model = DeepFM(clicks.field_sizes).to(device)
    optimizer = Adam(model.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    step = training_step(model, optimizer)
    if capture:
        step = graphed(step)
    losses = []
    for batch in zip(clicks.ids.to(device).split(BATCH), clicks.labels.to(device).split(BATCH), strict=True):
        losses.append(step(*batch))
        scheduler.step()  # the graph reads the new rate
    return model, torch.stack(losses)


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    _, losses = train("cuda" if on_gpu else "cpu", capture=on_gpu)
    print(f"loss {losses[0]:.3f} at first, {losses[-10:].mean():.3f} at the end")
