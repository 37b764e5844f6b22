"""This module makes deep ensembles of any method."""

import functools
from dataclasses import KW_ONLY, dataclass, field, replace

from dubito.checks import Check, worst_of_each
from dubito.diagnostics import convergence
from dubito.inference import Problem
from dubito.methods.base import Method, as_method
from dubito.methods.ensemble.anchoring import Anchors, anchors_if_needed
from dubito.methods.map import MAP
from dubito.methods.units import in_standard_units
from dubito.posterior import Draws, NetworkPosterior
from dubito.posterior.representations.mixture import EqualMixture
from dubito.runtime import Run, require_memory


@dataclass(frozen=True)
class Ensemble(Method):
    """An ensemble is an equal mixture of independent runs of one method.

    It predicts `p(y | x) = Σₘ pₘ(y | x)/M` over its M members (Lakshminarayanan et al. 2017,
    https://arxiv.org/abs/1612.01474). Their outputs are pooled, in shape `(draws, rows, ...)`.

    Args:
        method: What each member runs.
        members: None means 5, or one for each model in a list.
        redraw: Start every member but the first from fresh weights. With False they start from the
            model's, and differ by their batch order and dropout. None redraws, unless a trial shows
            that fresh weights learn less from the data than the model knows, as with a pretrained
            one. The members then stay around it.

    >>> x = torch.randn(100, 1)
    >>> y = 2 * x + 0.3 * torch.randn(100, 1)
    >>> model = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
    >>> method = db.Ensemble(db.MAP(epochs=50, learning_rate=0.05), members=3)
    >>> db.fit(model, (x, y), likelihood="gaussian", method=method).predict(x).outputs.shape
    torch.Size([3, 100, 1])
    """

    method: Method = field(default_factory=MAP)
    _: KW_ONLY
    members: int | None = None
    redraw: bool | None = None

    def __post_init__(self) -> None:
        as_method(self.method)
        self._flag("redraw")
        self._whole("members", at_least=1)

    @property
    def learns_from_scratch(self) -> bool:
        return self.method.learns_from_scratch

    def leaves_noise_untested(self, problem: Problem) -> bool:
        return isinstance(self.method, MAP) or self.method.leaves_noise_untested(problem)

    def fit(self, problem: Problem, run: Run) -> NetworkPosterior:
        count = problem.count("members", self.members, default=5)
        weights, what = problem.starts.weights[0], f"{count} members"
        # Members are held twice while they are joined, and training one takes a few copies more.
        remedy = "Use fewer members, or leave method out."
        require_memory((2 * count + 5) * weights.nbytes, weights.device, what, remedy)
        anchors, checks, tasks = None, list[Check](), []
        if self.redraw is None and count > len(problem.starts) and problem.region is None:
            anchors, checks = anchors_if_needed(problem, run.child("anchors"))
        for index in range(count):
            child = run.child("member", index, label=f"Member {index + 1} of {count}")
            tasks.append(
                (functools.partial(self._member, problem, anchors, index, run.seed), child)
            )
        members = run.map(tasks, problem.network.placement.device)
        draws = Draws.join([member.draws for member in members])
        checks += [check for member in members for check in member.checks]
        if anchors is not None and not self._keeps_to_anchors(problem):
            checks += anchors.drift(draws)
        if count > 1 and isinstance(self.method, MAP):
            checks.append(convergence.variety(problem, draws))
        return replace(
            members[0],
            method=self,
            estimates={},
            draws=draws,
            representation=EqualMixture.of([member.representation for member in members]),
            chains=sum(member.chains for member in members),
            checks=worst_of_each(checks),
        )

    def _keeps_to_anchors(self, problem: Problem) -> bool:
        """Tell whether the method can run under an anchor's prior, and the user gave no other."""
        takes_region = self.method.runs_in_subspace or isinstance(self.method, MAP)
        return takes_region and problem.prior is None

    def _member(
        self, problem: Problem, anchors: Anchors | None, index: int, seed: int, run: Run
    ) -> NetworkPosterior:
        """Fit one member, whose start comes from the ensemble's `seed` and all else from `run`."""
        method, redraw = self.method, self.redraw is not False
        if anchors is not None:
            anchored = anchors.around(anchors.anchor(index, Run(seed)), problem)
            if method.needs_trained_model:
                start = MAP().fit(anchored, run.child("training")).draws
                anchored = replace(problem, starts=start)
            elif not self._keeps_to_anchors(problem):
                anchored = replace(problem, starts=anchored.starts)
            return replace(method.fit(anchored, run), estimates={})
        fresh = redraw and index >= len(problem.starts)
        problem = replace(problem, starts=problem.starting_point(index, Run(seed), redraw=redraw))
        if fresh and method.needs_trained_model:
            start = in_standard_units(MAP(), problem, run.child("training")).draws
            problem = replace(problem, starts=start)
        return replace(method.fit(problem, run), estimates={})
