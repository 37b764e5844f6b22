"""The extremes of ResNet-50's Hessian, over all its 25.6 million weights.

The images are a few of CIFAR-10's (Krizhevsky 2009), enlarged, and labelled by the model itself.

    python examples/resnet_spectrum.py DATA

DATA holds cifar10/train.npz, with images (N, 32, 32, 3) as bytes.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForImageClassification

import dubito as db

ROWS, PIXELS, STEPS = 2, 224, 30
MEAN, SD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])  # ImageNet's.

cifar = np.load(Path(sys.argv[1]) / "cifar10" / "train.npz")
images = (torch.from_numpy(cifar["images"][:ROWS]) / 255 - MEAN) / SD
images = torch.nn.functional.interpolate(images.permute(0, 3, 1, 2), PIXELS, mode="bicubic")
model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
with torch.no_grad():
    labels = model(images).logits.argmax(-1)

print(db.geometry.spectrum(model, (images, labels), likelihood="categorical", steps=STEPS))
