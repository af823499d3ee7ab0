"""A target is a value: it alone decides what code is generated, whatever the host is."""

import pickle

import numpy as np
import pytest

from benchmarks.zoo import inflate
from neurun import Session
from neurun.backend.cpu import CpuBackend
from neurun.backend.cpu.host import host_target, nearest_arm_core
from neurun.backend.cpu.target import AVX512, NEON, Core, Unrolling
from neurun.config import Tuning
from neurun.ir.tensor import F32, Tensor
from neurun.system import Processor
from tests.support.primitives import convolution, graph_of
from tests.test_zoo import SKELETONS

SDOT_MASK, SDOT = 0xFFE0FC00, 0x4E809400  # SDOT Vd.4S, Vn.16B, Vm.16B


@pytest.mark.parametrize("features", [set(), {"dotprod"}])
def test_a_zoo_model_compiles_for_aarch64(features):
    (skeleton,) = (each for each in SKELETONS if each.stem == "mobilenet_v2_int8")
    with Session(bytes(inflate.inflate(skeleton)), backend="reference") as session:
        graph = session.specialized()
    segment = CpuBackend(Tuning(), NEON._replace(features=frozenset(features))).compile(graph)
    words = np.frombuffer(segment.image.code, np.uint32)
    assert 0xD65F03C0 in words  # RET
    assert (words & SDOT_MASK == SDOT).any() == bool(features)


@pytest.mark.parametrize(("spare_adders", "kernel"), [(False, "matrix product"), (True, "paired product")])
def test_the_costs_choose_the_algorithm(spare_adders, kernel):
    weights = np.random.default_rng(0).standard_normal((1, 1, 256, 256), F32)
    graph = graph_of([convolution(Tensor((1, 16, 16, 256), F32), weights, 1)])
    segment = CpuBackend(Tuning(), AVX512._replace(core=Core(spare_adders=spare_adders))).compile(graph)
    assert [each.name for each in segment.kernels if "product" in each.name] == [kernel]


@pytest.mark.parametrize(
    ("parts", "features", "name"),
    [
        ([0xD03], [], "cortex-a53"),
        ([0xD03, 0xD08], [], "cortex-a72"),  # RK3399
        ([0xD05], ["dotprod"], "cortex-a55"),
        ([0xD05, 0xD0B], ["dotprod"], "cortex-a76"),  # RK3588
        ([0xD42], ["dotprod"], "cortex-a76"),  # Jetson Orin's Cortex-A78AE
        ([0xD46, 0xD47, 0xD48], ["dotprod", "i8mm"], "neoverse-v2"),
        ([], ["dotprod"], "cortex-a76"),
    ],
)
def test_a_board_gets_the_target_of_its_fastest_core(parts, features, name):
    processor = Processor("aarch64", frozenset(features), parts=frozenset((0x41, part) for part in parts))
    assert nearest_arm_core(processor) == name


def test_the_cache_tells_targets_apart():
    host = host_target()
    same, other = pickle.loads(pickle.dumps(host)), host._replace(unrolling=Unrolling(tile_rows=4))
    assert hash(same) == hash(host)
    identities = [repr(CpuBackend(Tuning(), target).identity) for target in (None, same, other)]
    assert identities[0] == identities[1] != identities[2]
