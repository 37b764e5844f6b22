"""Fine-tune MiniLM on film reviews through a LoRA adapter, and defer its doubtful cases."""

import argparse
import tempfile
from pathlib import Path

import peft
import polars as pl
import torch
import transformers
from torch.utils.data import DataLoader

import dubito as db

NAME = "sentence-transformers/all-MiniLM-L6-v2"
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("data", type=Path, help="the folder that holds text/; see docs/benchmarks.md")
parser.add_argument("--rows", type=int, default=600, help="to train on, and as many to test")
options = parser.parse_args()
torch.manual_seed(0)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)


def collate(reviews):
    texts = [review["text"] for review in reviews]
    tokens = tokenizer(texts, truncation=True, max_length=64, padding=True, return_tensors="pt")
    return {**tokens, "labels": torch.tensor([review["label"] for review in reviews])}


reviews = pl.read_csv(options.data / "text/imdb_train.csv.gz").sample(
    fraction=1, shuffle=True, seed=0
)
train, validation, test = (
    DataLoader(
        reviews.slice(start * options.rows, rows).to_dicts(), 16, not start, collate_fn=collate
    )
    for start, rows in enumerate([options.rows, options.rows // 2, options.rows])
)

base = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", r=8)).train()
optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
for _ in range(2):
    for batch in train:
        optimiser.zero_grad()
        model(**batch).loss.backward()
        optimiser.step()

posterior = db.fit(model, train, likelihood=torch.nn.CrossEntropyLoss(), validation=validation)
print(*(check.advice for check in posterior.checks if check.name == "point_estimate"))

with tempfile.TemporaryDirectory() as folder:
    posterior.save(path := Path(folder, "adapter.dubito"), base=False)
    print(f"The file takes {path.stat().st_size / 1e6:.1f} MB.\n")
    posterior = db.load(path, model)

# The limit comes from the validation rows, so that the test rows judge it fairly.
doubts, p = posterior.predict(validation).entropy, posterior.predict(test)
is_right = p.probs.argmax(1) == torch.tensor([review["label"] for review in test.dataset])
print("| Meant to defer | Deferred | Accuracy on the rest |\n|---|---|---|")
for share in (0, 0.2, 0.5):
    is_kept = p.entropy <= (doubts.quantile(1 - share) if share else torch.inf)
    deferred, accuracy = 1 - is_kept.float().mean(), is_right[is_kept].float().mean()
    print(f"| {share:.0%} | {deferred:.0%} | {accuracy:.1%} |")
