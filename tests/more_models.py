"""Further models of kinds that users bring, in the form of the zoo's."""

import torch
import torch.nn.functional as F
import zoo
from torch import nn

ROWS = zoo.N_ROWS


class VisionTransformer(nn.Module):
    """Patches, a class token, learned positions and scaled dot-product attention."""

    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(1, 8, 4, stride=4), nn.RMSNorm(8)
        self.token = nn.Parameter(torch.zeros(1, 1, 8))
        self.positions = nn.Parameter(0.1 * torch.randn(5, 8))
        self.qkv, self.drop, self.head = nn.Linear(8, 24), nn.Dropout(0.1), nn.Linear(8, 2)

    def forward(self, images):
        patches = F.gelu(self.patches(images)).flatten(2).mT
        x = torch.cat([self.token.expand(len(images), -1, -1), patches], 1) + self.positions
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1))
        return self.head(self.drop(x[:, 0]))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(1, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.PReLU())
        self.up = nn.Sequential(nn.Dropout2d(0.1), nn.ConvTranspose2d(4, 3, 2, 2))
        self.out = nn.Conv2d(4, 1, 3, padding="same")

    def forward(self, images):
        return self.out(torch.cat([images, self.up(self.down(images))], 1))


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.levels = nn.Embedding(6, 3)
        self.body = nn.Sequential(
            nn.Linear(5, 16), nn.BatchNorm1d(16), nn.ELU(), nn.Dropout(0.1), nn.Linear(16, 1)
        )

    def forward(self, numbers, category):
        return self.body(torch.cat([numbers, self.levels(category)], 1)).squeeze(1)


class LowRankAdapter(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, inputs) / inputs**0.5)
        self.up = nn.Parameter(torch.zeros(outputs, 2))

    def forward(self, x):
        return super().forward(x) + x @ self.down.T @ self.up.T


class Experts(nn.Module):
    """Each expert sees only the rows that are routed to it."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(4, 3)
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))

    def forward(self, x):
        shares, chosen = self.gate(x).softmax(1).topk(2)
        result = torch.zeros_like(x[:, :3])
        for index, expert in enumerate(self.experts):
            rows, rank = (chosen == index).nonzero(as_tuple=True)
            result = result.index_add(0, rows, shares[rows, rank, None] * expert(x[rows]))
        return result


def _case(model, inputs, targets, likelihood):
    def take(rows):
        if isinstance(inputs, dict):
            return {key: value[rows] for key, value in inputs.items()}, targets[rows]
        return inputs[rows], targets[rows]

    return zoo._list_case(model, take, likelihood)


def vision_transformer():
    images = torch.randn(ROWS, 1, 8, 8)
    labels = torch.randint(2, (ROWS,))
    images[:, :, ::2] += 0.6 * labels[:, None, None, None]
    return _case(VisionTransformer(), images, labels, "categorical")


def denoising_unet():
    clean = F.interpolate(torch.randn(ROWS, 1, 3, 3), 6)
    return _case(UNet(), clean + 0.2 * torch.randn_like(clean), zoo._noisy(clean), "gaussian")


def tabular_embeddings():
    numbers, category = torch.randn(ROWS, 2), torch.randint(6, (ROWS,))
    targets = zoo._noisy(numbers[:, 0].sin() + torch.linspace(-1, 1, 6)[category])
    return _case(Tabular(), {"numbers": numbers, "category": category}, targets, "gaussian")


def low_rank_adapters():
    model, x = (
        nn.Sequential(LowRankAdapter(4, 16), nn.Tanh(), LowRankAdapter(16, 3)),
        torch.randn(ROWS, 4),
    )
    return _case(model, x, zoo._three_classes(x), "categorical")


def mixture_of_experts():
    x = torch.randn(ROWS, 4)
    return _case(Experts(), x, zoo._three_classes(x), "categorical")


def weight_normed_forecaster():
    normed, series = nn.utils.parametrizations.weight_norm, torch.randn(ROWS, 1, 7)
    model = nn.Sequential(
        normed(nn.Conv1d(1, 4, 3, dilation=2)), nn.SiLU(), nn.Flatten(), nn.Linear(12, 2)
    )
    return _case(model, series, zoo._noisy(series[:, 0, -2:] - series[:, 0, :2] / 2), "gaussian")


def _seeded(build):
    def seeded():
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return build()

    return seeded


CASES = {
    build.__name__: _seeded(build)
    for build in (
        vision_transformer,
        denoising_unet,
        tabular_embeddings,
        low_rank_adapters,
        mixture_of_experts,
        weight_normed_forecaster,
    )
}
