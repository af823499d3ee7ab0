"""Finds a mix that meets a bound and gives up little of the scheme that was asked for."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from neurun.errors import AccuracyError
from neurun.ir.graph import Node
from neurun.quantization.mixing import Mix, Mixer, moves_values
from neurun.quantization.report import Deviation, FloatResults
from neurun.quantization.schemes import INT8_WO, SCHEMES, Scheme
from neurun.quantization.sensitivity import Harm, harms
from neurun.quantization.weights import weights_of

STANDARD_ERRORS = 3.0  # The margin by which the samples must pass, so that new ones do too.
HEADROOM_DB = 3.0  # With less, the weights' own error would use over half of what the bound allows.


class MixSearch:
    """`ranking` orders the operators by their harm. A mix must pass on each of `checks`.

    The first of those did not calibrate. It is small, so the rest guard against hard inputs that it lacks.
    """

    def __init__(
        self, mixer: Mixer, min_snr: float, ranking: FloatResults, checks: Sequence[FloatResults]
    ) -> None:
        self._mixer, self._min_snr, self._ranking, self._checks = mixer, min_snr, ranking, checks
        self._deviations: dict[frozenset, list[Deviation]] = {}

    def deviations(self, mix: Mix) -> list[Deviation]:
        if (key := frozenset(mix.items())) not in self._deviations:
            with self._mixer.open(self._mixer.build(mix).model) as session:
                self._deviations[key] = [each.deviation(session) for each in self._checks]
        return self._deviations[key]

    def find(self) -> Mix:
        uniform, scheme = self._mixer.uniform, self._mixer.scheme
        if self._passes(uniform(scheme)):
            return uniform(scheme)
        if scheme.fallback:
            fallback = SCHEMES[scheme.fallback]
            if self._passes(uniform(fallback)):
                return self._partly(scheme, fallback)
            scheme = fallback
        if scheme.dynamic and self._passes(uniform(INT8_WO), HEADROOM_DB):
            return self._partly(scheme, INT8_WO)
        if self._passes({}) and (mix := self._partly(scheme, None)):
            return mix
        raise AccuracyError(
            f"no mix reaches {self._min_snr:g} dB: {scheme.name} gives "
            f"{self.deviations(uniform(scheme))[0].worst_db():.1f} dB, and no operator can stay in it",
            "lower --min_snr, or choose int16_wo",
        )

    def _passes(self, mix: Mix, headroom: float = 0.0) -> bool:
        return all(
            each.worst_db(STANDARD_ERRORS) >= self._min_snr + headroom for each in self.deviations(mix)
        )

    def _partly(self, scheme: Scheme, fallback: Scheme | None) -> Mix:
        """The fewest operators leave `scheme`, most harm for their cost first. It passes if they all do."""
        start, end = self._mixer.uniform(scheme), self._mixer.uniform(fallback) if fallback else {}
        cost = _work if scheme.activations or (scheme.dynamic and not scheme.block) else _stored

        def benefit(harm: Harm) -> float:
            return -harm.snr_db - 10 * math.log10(1 + sum(map(cost, harm.nodes)))

        ranked = sorted(harms(self._mixer, start, self._ranking), key=benefit, reverse=True)

        def mix(count: int) -> Mix:
            moved = self._with_followers(node for harm in ranked[:count] for node in harm.nodes)
            return {node: each for node in start if (each := fallback if node in moved else scheme)}

        most = len(ranked) - 1
        if scheme.activations and fallback:
            # Islands of integers lose to their conversions what they gain over dynamic products.
            total, spent, most = sum(_work(node) for harm in ranked for node in harm.nodes), 0, 0
            while most < len(ranked) and (spent := spent + sum(map(_work, ranked[most].nodes))) <= total / 2:
                most += 1
        if most < 1 or not self._passes(mix(most)):
            return end
        return mix(bisect_left(range(most), True, 1, key=lambda count: self._passes(mix(count))))

    def _with_followers(self, nodes: Iterable[Node]) -> set[Node]:
        """With those that only pass their results on, and would otherwise quantise them again."""
        moved, producers = (
            set(nodes),
            {each: node for node in self._mixer.graph.nodes for each in node.outputs},
        )
        for node in filter(moves_values, self._mixer.graph.nodes):
            if producers.get(node.inputs[node.op.main]) in moved:
                moved.add(node)
        return moved


def _stored(node: Node) -> int:
    found = weights_of(node)
    return found[0].size if found else 0


def _work(node: Node) -> int:
    """Multiply-adds at the stored shapes. A table takes none, but in float32 it takes room."""
    if not (found := weights_of(node)):
        return node.output.size
    weights, axis = found
    return max(node.output.size * weights.size // weights.shape[axis], weights.size)
