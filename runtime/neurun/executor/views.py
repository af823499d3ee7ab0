"""What a compiled model's plans tell of where its operators run."""

from collections.abc import Iterable

from neurun.placement.decision import Decision
from neurun.plan.compiled import CompiledModel, Plan, Step
from neurun.records import Placed, SegmentInfo


def decisions_of(plans: Iterable[Plan]) -> dict[int, Decision]:
    """By operator, in order."""
    made = {index: decision for plan in plans for index, decision in plan.decisions.items()}
    return {index: made[index] for index in sorted(made) if index >= 0}


def placement_of(compiled: CompiledModel, plans: Iterable[Plan]) -> list[Placed]:
    placement = list(compiled.placement)
    for index, each in decisions_of(plans).items():
        placement[index] = placement[index]._replace(backend=each.backend, reason=each.reason, ran=True)
    return placement


def segment_info(step: Step) -> SegmentInfo:
    kernels = [
        each._replace(operators=tuple(index for index in each.operators if index >= 0))
        if -1 in each.operators
        else each
        for each in step.work.kernels
    ]
    return SegmentInfo(step.backend, step.operators, kernels)
