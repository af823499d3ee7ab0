import numpy as np
import pytest

from neurun.backend.opencl.codegen import launches
from neurun.backend.opencl.runtime import device
from tests.support.opencl import opencl_backend

EMULATED_SIGNALS = """
#define PATIENCE (1 << 30)
#define HOST_PATIENCE (1 << 12)
int own_thread(void) { return get_local_id(0); }
uint draw(global uint* counter) { return atomic_inc(counter); }
uint leave(global uint* counter) { return atomic_inc(counter); }
uint acquire(global uint* counter) { return atomic_or(counter, 0); }
uint acquire_from_host(global uint* flag) { return atomic_or(flag, 0); }
void fence(void) {}
void release(global uint* counter, bool fenced) {
  barrier(CLK_GLOBAL_MEM_FENCE);
  if (get_local_id(0) == 0) atomic_inc(counter);
  barrier(CLK_GLOBAL_MEM_FENCE);
}
void release_to_host(global uint* flag) { release(flag, true); }
void fetch_ahead(global const char* line) {}
"""


@pytest.fixture
def rng():
    return np.random.default_rng(5)


@pytest.fixture
def chains_without_ptx(monkeypatch):
    if not opencl_backend().target.ptx:
        monkeypatch.setattr(launches, "SIGNALS", EMULATED_SIGNALS)
        # PoCL 3 mistranslates barriers inside a switch once the optimiser has merged branches.
        monkeypatch.setattr(device, "OPTIONS", [*device.OPTIONS, "-cl-opt-disable"])
