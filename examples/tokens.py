"""Says how unsure DistilGPT2 is of each next token, and how much of that lies in its weights.

The labels are the tokens themselves, as transformers takes them; Dubito finds from the model's own
loss that they are to be shifted. The posterior covers the last block's MLP. It does not cover the
last layer, because that shares its weights with the embedding, and so is the first layer too.

A few reviews stand in for the model's training text, so "epistemic" means what those reviews leave
open. They are too few to trust the scores.

    python examples/tokens.py DATA

DATA holds text/imdb_train.csv.gz and text/imdb_test.csv.gz, with a column text. The reviews are
those of Maas et al. (2011).
"""

import sys
from pathlib import Path

import polars as pl
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import dubito as db

NAME = "distilbert/distilgpt2"
TRAINING, TEST, TOKENS = 32, 8, 32
SENTENCE = "This is one of the best films about quantum chromodynamics I have ever seen."

folder = Path(sys.argv[1]) / "text"
model = AutoModelForCausalLM.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")


def batches(file: str, rows: int) -> list[dict[str, torch.Tensor]]:
    texts = pl.read_csv(folder / file)["text"].sample(rows, seed=0).to_list()
    options = {"padding": True, "truncation": True, "max_length": TOKENS, "return_tensors": "pt"}
    parts = [tokenizer(texts[start : start + 4], **options) for start in range(0, rows, 4)]
    return [{**p, "labels": p.input_ids.masked_fill(p.attention_mask == 0, -100)} for p in parts]


training, test = batches("imdb_train.csv.gz", TRAINING), batches("imdb_test.csv.gz", TEST)
for name, method in (
    ("before", db.MAP(epochs=0)),
    ("after", db.Laplace(weights="transformer.h.5.mlp.*")),
):
    posterior = db.fit(model, training, likelihood="categorical", method=method)
    print(f"{name:6}  perplexity {db.evaluate(posterior, test)['perplexity']:.1f}")
print(posterior)

tokens = tokenizer(SENTENCE, return_tensors="pt").input_ids
p = posterior.predict({"input_ids": tokens})
print(f"\n{'next token':14}probability  aleatoric  epistemic")
# The output at each position is about the token that follows it.
for at, token in enumerate(tokens[0, 1:].tolist()):
    print(
        f"{tokenizer.decode(token)!r:14}{p.probs[0, at, token]:11.4f}"
        f"{p.aleatoric[0, at]:11.3f}{p.epistemic[0, at]:11.3f}"
    )
