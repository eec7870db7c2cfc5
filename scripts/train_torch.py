#!/usr/bin/env python3
"""Train a small CTC model in torch from shards, on batches of similar width.

    train_torch.py DATASET [--epochs 2] [--checkpoint FILE]

DATASET needs the splits train and val. With --checkpoint, a killed run goes on where it was.
"""

import argparse
import os

import torch
from torch import nn

import shardkit

SAVE_EVERY = 500


def time_steps(width):
    return (width + 3) // 4


def network(classes: int) -> nn.Module:
    """Takes batch x 1 x 32 x width, and gives batch x classes x 1 x time steps."""
    layers, before = [], 1
    for filters, kernel, stride, padding in (16, 3, 2, 1), (32, 3, 2, 1), (64, 3, (2, 1), 1), (96, (4, 3), 1, (0, 1)):
        layers += [nn.Conv2d(before, filters, kernel, stride, padding), nn.BatchNorm2d(filters), nn.ReLU()]
        before = filters
    return nn.Sequential(*layers, nn.Conv2d(before, classes, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--checkpoint")
    args = parser.parse_args()
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"

    train, val = shardkit.open(args.dataset, "train"), shardkit.open(args.dataset, "val")
    loader = train.torch_loader(64, size=(32, None), channels=1, time_steps=time_steps)
    model = network(len(train.alphabet)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and os.path.exists(args.checkpoint):
        for name, state in torch.load(args.checkpoint).items():
            parts[name].load_state_dict(state)

    for epoch in range(loader.state_dict()["epoch"], args.epochs):
        losses = []
        for step, batch in enumerate(loader, 1):
            scores = model(batch["image"].to(device) / 255)[:, :, 0].permute(2, 0, 1).log_softmax(2)
            loss = nn.functional.ctc_loss(
                scores, batch["label"].to(device), time_steps(batch["width"]), batch["label_length"]
            )
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.detach())
            if args.checkpoint and step % SAVE_EVERY == 0:
                torch.save({name: part.state_dict() for name, part in parts.items()}, args.checkpoint + ".new")
                os.replace(args.checkpoint + ".new", args.checkpoint)
        print(f"Epoch {epoch + 1}: loss {torch.stack(losses).mean():.3f}")

    right = 0
    model.eval()
    with torch.no_grad():
        for batch in val.torch_loader(256, size=(32, None), channels=1):
            best = model(batch["image"].to(device) / 255)[:, :, 0].argmax(1)
            texts = val.alphabet.decode_ctc(best, time_steps(batch["width"]))
            right += sum(read == text for read, text in zip(texts, batch["text"], strict=True))
    print(f"Read {right:,} of {len(val):,} held-out words exactly: {right / len(val):.1%}")


if __name__ == "__main__":
    main()
