"""MNIST digits and the networks that are trained on them. Peers import this, so no Dubito."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRAINING_ROWS, BATCH_SIZE = 4096, 128


def load(folder):
    """10,000 images `(rows, 1, 28, 28)` between 0 and 1, and their labels, in a fixed shuffle."""
    with np.load(Path(folder) / "mnist" / "test.npz") as file:
        images, labels = torch.from_numpy(file["images"]), torch.from_numpy(file["labels"])
    order = torch.from_numpy(np.random.default_rng(0).permutation(len(labels)))
    return images[order, None] / 255, labels[order].long()


def training_loader(images, labels):
    return DataLoader(TensorDataset(images[:TRAINING_ROWS], labels[:TRAINING_ROWS]), BATCH_SIZE)


def mlp(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, classes))


def lenet():
    """LeNet-5, with dropout before each of its last two layers."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(256, 120), nn.ReLU()),
        *(nn.Dropout(0.25), nn.Linear(120, 84), nn.ReLU()),
        *(nn.Dropout(0.25), nn.Linear(84, 10)),
    )


MODELS = {"MLP": mlp, "LeNet": lenet}


def trained(model, loader, epochs=5):
    """The model after a short run of Adam, in evaluation mode."""
    optimiser = torch.optim.Adam(model.train().parameters(), lr=2e-3)
    for _ in range(epochs):
        for images, labels in loader:
            nn.functional.cross_entropy(model(images), labels).backward()
            optimiser.step()
            optimiser.zero_grad()
    return model.eval()
