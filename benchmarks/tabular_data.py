"""The tables on which Dubito meets gradient boosting, and their splits. Peers import this."""

import numpy as np
import pandas as pd
from uci_data import split, table_path

#: How many splits are run.
SETS = {
    **dict.fromkeys(["boston", "concrete", "energy", "yacht", "wine"], 5),
    **dict.fromkeys(["kin8nm", "naval", "power", "protein", "covertype", "adult"], 1),
    "titanic": 5,
}
CLASSES = ("covertype", "adult", "titanic")


def load(folder, name, index):
    """The training and the test frame, with the target last. Classes are split 75 to 25."""
    if name == "covertype":
        frame = pd.read_csv(folder / "covertype.csv.gz")
    elif name == "adult":
        path = folder / "tables" / "adult.data.gz"
        frame = pd.read_csv(path, header=None, skipinitialspace=True).add_prefix("c")
    elif name == "titanic":
        frame = pd.read_csv(folder / "tables" / "titanic.csv")
        frame = frame[[*frame.columns.drop("Survived"), "Survived"]]
    else:
        frame = pd.read_csv(table_path(folder, name))
    if name in CLASSES:
        order = np.random.default_rng(index).permutation(len(frame))
        rows = np.sort(order[len(frame) // 4 :]), order[: len(frame) // 4]
    else:
        rows = split(folder, name, index, len(frame))
    return tuple(frame.iloc[part] for part in rows)
