"""Lets a thread take a slice of the channels through a GEMM and the depthwise or pooling window after it.

In a low image, bands of rows would be mostly overlap, and each would read all the weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise

from neurun.backend.cpu.codegen.kernel import CpuKernel
from neurun.backend.cpu.primitives import Gemm, Stencil
from neurun.backend.cpu.schedule.depth_first import DepthFirstTiling
from neurun.backend.cpu.schedule.division import scattering_cycles, segment_cycles
from neurun.backend.cpu.schedule.footprint import Footprint
from neurun.backend.cpu.schedule.tasks import Machine, ParallelStep, ThreadTask
from neurun.ir.view import ceil_div


def can_slice(product: CpuKernel, window: CpuKernel) -> bool:
    """Whether each channel of the window reads only that column of the product."""
    if not (isinstance(product.primitive, Gemm) and isinstance(window.primitive, Stencil)):
        return False
    source, channels = window.primitive.source, window.primitive.shape[-1]
    views = [
        *product.primitive.writes(),
        *(v for v in window.primitive.reads() if v.tensor in product.written),
    ]
    pitch = math.gcd(*(stride for view in views for extent, stride in view.axes[:-1] if extent > 1))
    return (
        views[1:] == [source]
        and all(view.axes[-1] == (channels, 1) and view.offset == source.offset for view in views)
        and pitch >= channels
        and product.columns.count == product.columns.counts[-1]
    )


class SlicedTiling(DepthFirstTiling):
    """A task is one band of one slice. It computes all of the product that it needs, in scratch memory."""

    def __init__(self, chain: Sequence[Footprint], bands: int, slices: int) -> None:
        product, window = self.kernels = [each.kernel for each in chain]
        super().__init__(chain, product.written, bands)
        channels, panel, unit = window.primitive.shape[-1], product.columns.box[-1], window.columns.box[-1]
        cuts = {round(cut * panel / unit) for cut in product.columns.cuts(slices)[:-1]}
        # For each slice, the units of columns of both kernels. The window's last vector may reach back.
        self.slices = [
            {
                product: (
                    min(first * unit, channels - unit) // panel,
                    ceil_div(min(end * unit, channels), panel),
                ),
                window: (first, end),
            }
            for first, end in pairwise(sorted({*cuts, window.columns.count}))
        ]

    def cycles(self, machine: Machine) -> float:
        """Of its longest task, apart from fetching the product's source."""
        product, window = self.kernels
        widths = [
            max(each[k][1] - each[k][0] for each in self.slices) / k.columns.count for k in self.kernels
        ]
        times, target = self.slowest_share(self.count), machine.target
        is_long = times[0] * widths[0] > target.threading.long_task_cycles
        if is_long or self.scratch_bytes * widths[0] > target.caches.l2_chain_bytes:
            return math.inf
        return (
            sum(
                machine.overlapped(time * width, kernel.shared_bytes * width)
                for kernel, time, width in zip(self.kernels, times, widths, strict=True)
            )
            + segment_cycles(product, times[0] / product.cycles)
            + scattering_cycles(window, times[1] / window.cycles, widths[1])
        )

    def step(self, threads: int) -> ParallelStep:
        bands = [self.calls(self.redo, band, band + 1) for band in range(self.count)]
        tasks = [
            ThreadTask([call._replace(columns=columns[call.kernel]) for call in calls])
            for calls in bands
            for columns in self.slices
            if calls
        ]
        return ParallelStep(self.kernels, tasks, self.scratch_bytes, self.private, is_sliced=True)
