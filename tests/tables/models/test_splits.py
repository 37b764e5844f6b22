import numpy as np
import pytest
import torch

from dubito.tables.models.splits import Splitter


def split_up(seed, **roles):
    """Random rows in the splitter's order, and their splits."""
    rng = np.random.default_rng(seed)
    rows = int(rng.integers(40, 400))
    sizes = rng.dirichlet(np.full(int(rng.integers(4, 30)), 0.5))
    clusters = np.r_[np.arange(4), rng.choice(len(sizes), rows - 4, p=sizes)]
    times = np.r_[0.0, 1, 2, np.nan, rng.integers(0, rng.integers(3, 200), rows - 4)]
    splitter = Splitter(
        torch.tensor(clusters) if roles.get("clusters") else None,
        roles.get("groups", False),
        torch.tensor(times) if roles.get("time") else None,
        roles.get("single", False),
    )
    order, splitter = splitter.ordered(torch.tensor(rng.normal(size=rows)), seed)
    assert sorted(order.tolist()) == list(range(rows))
    return clusters[order], times[order], splitter.splits(rows)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("single", [False, True])
def test_a_cluster_stays_in_one_fold(seed, single):
    clusters, _, splits = split_up(seed, clusters=True, single=single)
    assert len(splits) == (1 if single else 4)
    for train, tests in splits:
        assert len(train) + len(test := tests["shuffled"]) == len(clusters)
        assert 0 < len(test) < len(clusters)
        assert not set(clusters[train.numpy()]) & set(clusters[test.numpy()])


@pytest.mark.parametrize("seed", range(20))
def test_later_rows_and_new_groups_are_what_they_are_called(seed):
    clusters, times, splits = split_up(seed, clusters=True, groups=True, time=True)
    kinds = [kind for _, tests in splits for kind in tests]
    assert kinds.count("new groups") == 4
    assert 1 <= kinds.count("later") <= 4
    for train, tests in splits:
        for kind, test in tests.items():
            assert not set(train.tolist()) & set(test.tolist())
            if kind == "later":
                assert times[train.numpy()].max() < times[test.numpy()].min()
            if kind == "new groups":
                assert not set(clusters[train.numpy()]) & set(clusters[test.numpy()])
