"""Train a graph network by IVON to tell three kinds of random graph apart, and show it a fourth."""

import networkx
import torch
from torch import nn
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GraphConv, global_mean_pool
from torch_geometric.utils import degree, from_networkx

import dubito as db

torch.manual_seed(0)
#: Each makes a graph of 20 nodes and about 40 edges from a seed. The last is never trained on.
KINDS = (
    lambda seed: networkx.gnm_random_graph(20, 40, seed),
    lambda seed: networkx.watts_strogatz_graph(20, 4, 0.6, seed),
    lambda seed: networkx.barabasi_albert_graph(20, 2, seed),
    lambda seed: networkx.Graph(networkx.random_geometric_graph(20, 0.31, seed=seed).edges),
)


def loader(kinds, seeds):
    graphs = [from_networkx(KINDS[kind](seed)) for seed in seeds for kind in kinds]
    for graph, kind in zip(graphs, kinds * len(seeds), strict=True):
        graph.x = degree(graph.edge_index[0], graph.num_nodes)[:, None] / 2 - 2
        graph.y = torch.tensor([kind])
    return DataLoader(graphs, batch_size=32, shuffle=True)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([GraphConv(1, 16, "mean"), GraphConv(16, 16, "mean")])
        self.head = nn.Linear(16, 3)

    def forward(self, graphs):
        hidden = graphs.x
        for layer in self.layers:
            hidden = layer(hidden, graphs.edge_index).relu()
        return self.head(global_mean_pool(hidden, graphs.batch))


train, validation, test = (loader([0, 1, 2], range(start, start + 100)) for start in (0, 100, 200))
posterior = db.fit(
    Classifier(),
    train,
    likelihood="categorical",
    method=db.IVON(),
    validation=validation,
    batch=lambda graphs: (graphs, graphs.y),
)
scores = db.evaluate(posterior, test)
print(
    f"On test graphs, the accuracy is {scores['accuracy']:.0%} and the NLL {scores['nll']:.2f}.\n"
)
print("| Graphs | Mean confidence | Unfamiliar |\n|---|---|---|")
for name, graphs in (("of the three kinds", test), ("geometric", loader([3], range(300)))):
    confidence, flagged = posterior.predict(graphs).probs.amax(1), posterior.unfamiliar(graphs)
    print(f"| {name} | {confidence.mean():.0%} | {flagged.float().mean():.0%} |")
