"""Which steps share a barrier, and how many threads a model gets."""

import numpy as np

from neurun.backend.cpu import CpuBackend
from neurun.config import Tuning
from neurun.ir.expr import load
from neurun.ir.tensor import F32, Tensor
from tests.backend.cpu.schedule.test_depth_first import run_in_every_way
from tests.support.models import random_array
from tests.support.primitives import convolution, graph_of


def product(rng, source, channels, **options):
    return convolution(source, random_array(rng, (1, 1, source.shape[-1], channels), F32), **options)


def result(primitive):
    return primitive.stores[0].view.tensor


def test_branches_share_a_step_and_what_reads_them_does_not():
    rng, source = np.random.default_rng(0), Tensor((1, 2, 3, 300), F32)
    left, right = product(rng, source, 1500), product(rng, source, 700)
    last = product(rng, result(left), 700, finish=lambda total: total + load(result(right)))
    graph, inputs = graph_of([left, right, last]), [random_array(rng, source.shape, F32)]
    segments = [CpuBackend(Tuning(threads=count)).compile(graph) for count in (1, 5)]
    alone, shared = (len(segment.image.tables.steps) for segment in segments)
    assert segments[1].image.threads == 5 and shared < alone

    results = [outputs for segment in segments for outputs in run_in_every_way(segment, inputs)]

    assert len({outputs[0].tobytes() for outputs in results}) == 1


def test_a_small_model_takes_no_more_threads_for_being_offered_more():
    rng = np.random.default_rng(0)
    graph = graph_of([product(rng, Tensor((1, 30, 30, 64), F32), 64)])
    few, many, most = (
        CpuBackend(Tuning(threads=count)).compile(graph).image.threads for count in (2, 32, 256)
    )
    assert 2 == few <= many == most < 32
