"""The time of an epoch under db.optim.IVON, beside AdamW and the package ivon-opt, on one core.

The three take turns, and each one's fastest epoch counts. The rows are made up.
"""

import argparse
import contextlib
import copy
import time

import ivon
import peft
import torch
import transformers
from torch import nn

import dubito as db

BATCHES, ROUNDS = 6, 5


def models():
    """Yield a name, a model and one batch of its inputs."""
    layers = [nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)]
    yield "MLP, batches of 128", nn.Sequential(*layers), torch.randn(128, 784)
    sizes = {"hidden_sizes": [16, 32, 64], "depths": [3, 3, 3], "embedding_size": 16}
    config = transformers.ResNetConfig(**sizes, layer_type="basic", num_labels=10)
    resnet = transformers.ResNetForImageClassification(config)
    yield "ResNet-20, batches of 64", resnet, torch.randn(64, 3, 64, 64)
    sizes = {"hidden_size": 256, "num_hidden_layers": 4, "intermediate_size": 1024}
    config = transformers.BertConfig(vocab_size=8000, **sizes, num_attention_heads=4, num_labels=10)
    bert, tokens = transformers.BertForSequenceClassification(config), torch.randint(8000, (16, 64))
    yield "BERT, 16 × 64 tokens", bert, tokens
    adapted = peft.get_peft_model(copy.deepcopy(bert), peft.LoraConfig(task_type="SEQ_CLS", r=8))
    yield "the same with LoRA", adapted, tokens


def epoch(model, optimiser, inputs):
    labels, started = torch.arange(len(inputs)) % 10, time.process_time()
    for _ in range(BATCHES):
        draws = hasattr(optimiser, "sampled_params")
        with optimiser.sampled_params(train=True) if draws else contextlib.nullcontext():
            optimiser.zero_grad()
            outputs = model(inputs)
            nn.functional.cross_entropy(getattr(outputs, "logits", outputs), labels).backward()
        optimiser.step()
    return time.process_time() - started


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print("| Model | Trained weights | AdamW, ms a step | Dubito's IVON, times that | ivon-opt |")
    print("|---" * 5 + "|")
    kinds = (
        (torch.optim.AdamW, {"lr": 1e-4}),
        (db.optim.IVON, {"lr": 0.01, "ess": 50_000}),
        (ivon.IVON, {"lr": 0.01, "ess": 50_000}),
    )
    for name, model, inputs in models():
        sides = []
        for kind, settings in kinds:
            twin = copy.deepcopy(model).train()
            trainable = [parameter for parameter in twin.parameters() if parameter.requires_grad]
            sides.append((twin, kind(trainable, **settings)))
        seconds = [[epoch(*side, inputs) for side in sides] for _ in range(ROUNDS)]
        adam, ours, theirs = torch.tensor(seconds).amin(0).tolist()
        cells = f"{sum(p.numel() for p in trainable):,}", f"{1000 * adam / BATCHES:.0f}"
        print(f"| {name} | {' | '.join(cells)} | {ours / adam:.2f} | {theirs / adam:.2f} |")


if __name__ == "__main__":
    main()
