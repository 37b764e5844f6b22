"""Models and batches of transformers, peft and PyTorch Geometric, as those libraries make them."""

import copy
import json
from dataclasses import dataclass

import peft
import pytest
import safetensors
import torch
import transformers as hf
from problems import mlp, trained_mlp, wave
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

import dubito as db

pytestmark = pytest.mark.filterwarnings("ignore::dubito.errors.TrustWarning")
AS_IT_IS = db.MAP(epochs=0)
BERT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 16, "num_labels": 3, "initializer_range": 0.5}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 40, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
BART |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
BART |= {"encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
GPT = {"vocab_size": 40, "n_embd": 16, "n_layer": 1, "n_head": 2, "initializer_range": 0.5}
HEADS = {
    "sequence": lambda: hf.BertForSequenceClassification(hf.BertConfig(**BERT)),
    "token": lambda: hf.BertForTokenClassification(hf.BertConfig(**BERT)),
    "masked": lambda: hf.BertForMaskedLM(hf.BertConfig(**BERT)),
    "causal": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**GPT, bos_token_id=0, eos_token_id=0)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**BART)),
}


def tokens(head, rows=24):
    """The labels have the inputs' length, so that a wrong shift or decoder input would fit too."""
    ids = torch.randint(3, 40, (rows, 7))
    mask = (torch.arange(7) < torch.randint(3, 8, (rows, 1))).long()
    labels = ids if head == "causal" else torch.randint(3, ids.shape) + 5 * (head not in ("token",))
    labels = torch.randint(3, (rows,)) if head == "sequence" else labels.where(mask == 1, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


@pytest.mark.parametrize("head", HEADS)
def test_a_point_estimate_has_the_nll_that_transformers_computes(head, tmp_path):
    model, train, test = HEADS[head]().eval(), tokens(head), tokens(head)
    posterior = db.fit(model, train, likelihood="categorical", method=AS_IT_IS)
    posterior.save(path := tmp_path / "p.dubito", base=False)
    parts = [
        {name: values[rows] for name, values in test.items()} for rows in torch.arange(24).split(10)
    ]
    for each in (posterior, db.load(path, model)):
        assert db.evaluate(each, parts)["nll"] == pytest.approx(model(**test).loss.item(), rel=1e-5)


@pytest.mark.parametrize("head", ["t5", "bart"])
@pytest.mark.parametrize("method", [None, db.Laplace(draws=4), db.IVON(epochs=2, draws=2)])
def test_an_encoder_decoder_is_fitted_on_its_labels(head, method):
    model, data = HEADS[head]().eval(), tokens(head)
    inputs = {name: values for name, values in data.items() if name != "labels"}
    posterior = db.fit(model, (inputs, data["labels"]), likelihood="categorical", method=method)
    decoded = inputs | {
        "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(data["labels"])
    }
    assert_close(posterior.predict(data).probs, posterior.predict(decoded).probs)
    assert posterior.predict(data).epistemic.mean() > 0
    with pytest.raises(db.InputError, match="decoder_input_ids"):
        posterior.predict(inputs)


def with_adapter(base):
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False, lora_dropout=0.1)
    return peft.get_peft_model(copy.deepcopy(base), config).eval()


def stored(path):
    with safetensors.safe_open(path, "pt") as file:
        names = file.keys()
        return json.loads(file.metadata()["dubito"]), {
            name: file.get_tensor(name) for name in names
        }


@pytest.mark.parametrize(
    "method",
    [None, db.Laplace(), db.IVON(epochs=3, draws=4), db.Ensemble(db.MAP(epochs=2), members=2)],
)
def test_an_adapters_file_leaves_out_the_base(method, tmp_path):
    model, data = with_adapter(HEADS["sequence"]()), tokens("sequence")
    posterior = db.fit(model, data, likelihood="categorical", method=method)
    posterior.save(whole := tmp_path / "whole.dubito")
    posterior.save(path := tmp_path / "adapter.dubito", base=False)
    kinds = {name.split("/")[0] for name, tensor in stored(path)[1].items() if tensor.numel()}
    assert [name for name in stored(path)[1] if name.startswith("network/")] == [
        "network/probe/answers"
    ]
    assert "prior" not in kinds
    assert ("draws" in kinds) == (not isinstance(method, db.Laplace | None))
    loaded, expected = db.load(path, model), db.load(whole, model)
    assert_close(loaded.predict(data).outputs, expected.predict(data).outputs, rtol=0, atol=0)
    assert_close(loaded.novelty(data), expected.novelty(data), rtol=0, atol=0)
    other = copy.deepcopy(model)
    other.load_state_dict(loaded.sample(1)[0])
    other = copy.deepcopy(model)
    other.base_model.model.bert.embeddings.LayerNorm.bias.data[3] += 1e-4
    other.base_model.model.bert.pooler.dense.bias.data += 1
    with pytest.raises(db.InputError, match=r"embeddings\.LayerNorm\.bias is not the one"):
        db.load(path, other)


def test_a_loaded_posterior_leaves_out_only_what_its_model_has(tmp_path):
    x, y = wave(200)
    model, fresh = trained_mlp((x, y), 3, 8, 1, epochs=200), mlp(3, 8, 1, activation=nn.Tanh)
    posterior = db.fit(model, (x, y), likelihood="gaussian")
    posterior.save(path := tmp_path / "p.dubito")
    db.load(path, fresh).save(path, base=False)
    assert_close(db.load(path, fresh).predict(x).mean, posterior.predict(x).mean)
    posterior.save(path, base=False)
    assert_close(db.load(path, model.double()).predict(x).mean.float(), posterior.predict(x).mean)


class GraphClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head = GCNConv(3, 8), nn.Linear(8, 2)

    def forward(self, graphs):
        graphs.x = self.convolution(graphs.x, graphs.edge_index).tanh()  # As people do write it.
        return self.head(global_mean_pool(graphs.x, graphs.batch))


def graphs(count):
    def graph(label, nodes):
        edges = torch.randint(nodes, (2, 2 * nodes))
        return Data(torch.randn(nodes, 3).double() + label, edges, y=torch.tensor([label]))

    return [graph(index % 2, 3 + index % 5) for index in range(count)]


@pytest.mark.parametrize(
    "method",
    [
        None,
        db.Laplace(),
        db.IVON(epochs=3, draws=4),
        db.SWAG(epochs=3, learning_rate=0.01, draws=2),
    ],
)
def test_graph_batches_are_read_by_a_function(method, tmp_path):
    model, rows = GraphClassifier(), graphs(48)
    before, options = copy.deepcopy(rows), {"batch": lambda batch: (batch, batch.y)}
    loader, held_out = GraphLoader(rows, 16, shuffle=True), GraphLoader(graphs(24), 16)
    posterior = db.fit(
        model, loader, likelihood="categorical", method=method, validation=held_out, **options
    )
    together, labels = posterior.predict(loader), torch.arange(48) % 2
    for part in (slice(5), slice(7, 8)):
        alone = posterior.predict(Batch.from_data_list(rows[part]))
        assert_close(alone.probs, together.probs[part], rtol=1e-4, atol=1e-5)
    assert posterior.novelty(loader).shape == (48,)
    posterior.save(path := tmp_path / "p.dubito")
    nll = db.evaluate(db.load(path, model, **options), loader)["nll"]
    assert nll == pytest.approx(-together.log_prob(labels).mean().item(), rel=1e-4)
    assert all(torch.equal(a.x, b.x) for a, b in zip(rows, before, strict=True))


def test_the_curvature_of_graph_batches_is_that_of_their_features():
    model, rows, prior = GraphClassifier(), graphs(40), db.priors.Normal(precision=2.0)
    everything, body = Batch.from_data_list(rows), copy.deepcopy(model)
    body.head, everything.x = nn.Identity(), everything.x.float()
    features, options = (
        body(everything.clone()).detach(),
        {"likelihood": "categorical", "prior": prior},
    )
    ours = db.fit(model, GraphLoader(rows, 16), batch=lambda batch: (batch, batch.y), **options)
    expected = db.fit(model.head, (features, everything.y), **options)
    assert_close(
        ours.predict(everything).epistemic, expected.predict(features).epistemic, rtol=1e-3, atol=0
    )


class NodeClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GCNConv(3, 8), GCNConv(8, 2)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).relu(), edge_index)


@pytest.mark.parametrize("method", [None, db.Laplace(), AS_IT_IS])
def test_the_nodes_of_one_graph_are_its_rows(method):
    model, is_known = NodeClassifier(), torch.arange(60) < 40
    graph = Data(torch.randn(60, 3), torch.randint(60, (2, 150)), y=torch.randint(2, (60,)))

    def read(graph):
        return (graph.x, graph.edge_index), graph.y.where(is_known, -100)

    posterior = db.fit(model, graph, batch=read, likelihood="categorical", method=method)
    assert posterior.predict(graph).probs.shape == (60, 2)
    expected = functional.cross_entropy(model(graph.x, graph.edge_index)[:40], graph.y[:40])
    tolerance = 1e-5 if method is AS_IT_IS else 0.05
    assert db.evaluate(posterior, graph)["nll"] == pytest.approx(expected.item(), rel=tolerance)


@dataclass(frozen=True, slots=True)
class Rows:
    features: torch.Tensor
    answers: torch.Tensor


class TakesRows(nn.Linear):
    def forward(self, rows):
        return super().forward(rows.features)


def test_any_object_may_be_a_batch():
    (x, y), plain, model = wave(64), nn.Linear(3, 1), TakesRows(3, 1)
    model.load_state_dict(plain.state_dict())
    options = {"likelihood": "gaussian", "method": db.Laplace(structure="full")}
    batches = [Rows(*part) for part in zip(x.double().split(16), y.split(16), strict=True)]
    ours = db.fit(model, batches, batch=lambda rows: (rows, rows.answers), **options)
    expected = db.fit(plain, (x, y), **options)
    assert ours.log_evidence == pytest.approx(expected.log_evidence, rel=1e-3)
    with pytest.raises(db.InputError, match=r"batch= fails on a Rows.*label"):
        db.fit(model, batches, batch=lambda rows: (rows, rows.label), **options)
    with pytest.raises(db.InputError, match="cannot be stacked"):
        db.fit(model, torch.utils.data.ConcatDataset([batches]), batch=lambda rows: rows, **options)


@pytest.mark.parametrize("form", ["pair", "loader", "list"])
@pytest.mark.parametrize("method", [None, db.Laplace()])
def test_max_rows_scales_a_samples_curvature_to_the_whole(form, method, monkeypatch):
    monkeypatch.setattr("dubito.inference.examination._MAX_CACHED_ELEMENTS", 0)
    x, model, seen = torch.randn(40_000, 3), nn.Linear(3, 1), []
    x = x[x[:, 0].argsort()]  # The first rows alone would not do.
    y = model(x).detach() + 0.3 * torch.randn(40_000, 1)
    data = {
        "pair": (x, y),
        "loader": DataLoader(TensorDataset(x, y), 500),
        "list": list(zip(x.split(500), y.split(500), strict=True)),
    }[form]
    options = {"likelihood": "gaussian", "method": method, "prior": db.priors.Normal()}
    expected = db.fit(model, (x, y), **options).predict(x[::999])
    model.register_forward_hook(lambda _, args, __: seen.append(len(args[0])))
    posterior = db.fit(model, data, max_rows=2000, **options)
    assert sum(seen) < 12_000
    assert "2,000 of the 40,000 rows" in str(posterior)
    # A variance from 2,000 rows has a standard error of about 3%, and the noise adds as much.
    assert_close(posterior.predict(x[::999]).epistemic, expected.epistemic, rtol=0.2, atol=0)
    with pytest.raises(db.InputError, match="max_rows is for Laplace"):
        db.fit(model, data, likelihood="gaussian", method=db.MCLMC(), max_rows=2000)


@pytest.mark.parametrize("head", ["causal", "t5"])
def test_labels_that_come_beside_the_inputs_mean_the_same(head):
    model, data = HEADS[head]().eval(), tokens(head)
    rows = DataLoader([{n: v[i] for n, v in data.items()} for i in range(24)], 24)
    options = {"likelihood": "categorical", "method": AS_IT_IS}
    posterior = db.fit(model, [data], batch=lambda b: (b, b.pop("labels")), **options)
    assert db.evaluate(posterior, rows)["nll"] == pytest.approx(model(**data).loss.item(), rel=1e-5)
    assert len(posterior.predict(rows)) == 24


def test_an_adapter_that_peft_saved_and_loaded_takes_the_file(tmp_path):
    base, data = HEADS["sequence"](), tokens("sequence")
    settings = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query"])
    model = peft.get_peft_model(copy.deepcopy(base), settings).eval()
    posterior = db.fit(model, data, likelihood="categorical")
    posterior.save(path := tmp_path / "p.dubito", base=False)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    base.classifier.reset_parameters()  # A pretrained base gets a new head at each loading.
    again = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    assert_close(db.load(path, again).predict(data).probs, posterior.predict(data).probs)


@pytest.mark.filterwarnings("error::dubito.errors.TrustWarning")
def test_inputs_that_miss_the_rescaling_of_the_batch_function_draw_a_warning(tmp_path):
    x, y = wave(200)
    model, raw = trained_mlp((x, y), 3, 8, 1, epochs=200), 50 * x + 100
    loader = DataLoader(TensorDataset(raw, y), 64)
    posterior = db.fit(model, loader, likelihood="gaussian", batch=lambda b: (b[0] / 50 - 2, b[1]))
    assert_close(posterior.predict(loader).mean.flatten(), model(x).flatten(), atol=1e-3, rtol=0)
    posterior.save(tmp_path / "p.dubito")
    with pytest.warns(db.TrustWarning, match="has not been applied"):
        posterior.predict(raw)
    with pytest.warns(db.TrustWarning, match="has not been applied"):
        db.evaluate(db.load(tmp_path / "p.dubito", model), loader)
    db.fit(
        model, (x.double(), y), likelihood="gaussian", batch=lambda b: (b[0].float(), b[1])
    ).predict(x)
