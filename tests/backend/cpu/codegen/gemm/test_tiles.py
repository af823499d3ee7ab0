"""The search for a register tile skips only those that could not win."""

import random

import pytest

from neurun.backend.cpu.codegen.gemm import tiles
from neurun.backend.cpu.named_targets import TARGETS


@pytest.mark.parametrize("name", ["x86-64-v3", "x86-64-v4", "cortex-a76"])
def test_the_chosen_tile_is_as_good_as_any(name):
    target, pick = TARGETS[name], random.Random(0).randint
    for _ in range(60):
        shape = pick(1, 3), pick(1, 300), pick(1, 300), pick(1, 3), pick(1, 1000)
        problem = tiles.GemmProblem(*shape, target.lanes, 1, True, by_lane=target.multiplies_by_lane)
        least = min(
            tiles._priced(problem, target, rows, columns, split_k).cycles
            for columns, split_k, most in tiles._widths(problem, target)
            for rows in range(most // 2 + 1, most + 1)
        )
        assert tiles.choose_tile(problem, target).cycles < 1.01 * least
