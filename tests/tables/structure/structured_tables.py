"""Simulated tables with a time, with groups, or with columns that only look like them."""

import numpy as np
import pandas as pd


def shop_sales(seed, days=360, stores=3, drift=1.0):
    """Daily sales of some stores, with a price, a weekly season and a level that wanders."""
    rng = np.random.default_rng(seed)
    day, store = (grid.ravel() for grid in np.indices((days, stores)))
    level = drift * np.cumsum(0.02 + 0.15 * rng.normal(size=days))
    frame = pd.DataFrame(
        {
            "date": pd.Timestamp("2022-01-03") + pd.to_timedelta(day, "D"),
            "store": np.array(list("abcdefgh"))[store],
            "price": rng.normal(size=len(day)),
        }
    )
    mean = level[day] + 2 * (day % 7 == 5) + store - frame["price"]
    return frame.assign(sales=mean + rng.normal(size=len(day)))


def visits(seed, patients=80, each=5, spread=1.5, name=lambda i: f"p{i}"):
    """Several visits of each patient, whose age does not change."""
    rng = np.random.default_rng(seed)
    who = rng.permutation(np.repeat(np.arange(patients), each))
    frame = pd.DataFrame(
        {
            "patient": [name(i + 1000 * seed) for i in who],
            "age": rng.normal(size=patients)[who],
            "dose": rng.normal(size=len(who)),
        }
    )
    mean = frame["dose"] + spread * rng.normal(size=patients)[who]
    return frame.assign(y=mean + rng.normal(size=len(who)))
