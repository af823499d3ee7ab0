"""Wraps tasks in OpenCL kernels: each on its own, or many stages chained in one launch.

In a chain, work-groups draw numbered jobs from a counter, and a job waits until all the jobs of earlier
stages are done. Those were drawn earlier, by groups that are already running, so the chain finishes however
few groups the device runs at once.
"""

from __future__ import annotations

from collections.abc import Iterator

from neurun.backend.opencl.codegen import scalars
from neurun.backend.opencl.codegen.gemm.tensor_cores import TENSOR_PRELUDE
from neurun.backend.opencl.codegen.kernel import Stage, TileTask
from neurun.backend.opencl.costs import STAGE
from neurun.backend.opencl.target import LINE_BYTES, OpenclTarget
from neurun.ir.view import ceil_div

TABLE_WORDS = 1280  # Of a chain's table of tasks, which each work-group copies to local memory.
ROW_FIELDS = (
    "LENGTH",
    "KIND",
    "FIRST_JOB",
    "END_JOB",
    "JOBS_BEFORE",
    "TILES",
    "AHEAD",
    "AHEAD_LINES",
    "FENCED",
)
"""What a row of the table holds before its task's arguments."""
COUNTER_BYTES = 3 * LINE_BYTES  # Jobs drawn, jobs done and groups gone, each in a cache line of its own.
# A kernel's time to compile grows faster than its length, but each launch adds about 4 microseconds to a run.
MAX_CHAINED_KINDS = 48
CHAIN_BYTES = range(300_000, 159_999, -20_000)  # The limits on a chain's source that may be chosen.
DOUBLING_BYTES = 300_000  # In a source this long, a byte takes twice as long to compile as in a short one.
CHAIN_MICROSECONDS = 100  # Of estimated work, beside which one more launch counts for little.
BATCH_MICROSECONDS = 5000  # Of estimated work between looks at the cancel flag; far below any watchdog.

# `own_thread` is opaque so that the compiler cannot keep every task's index arithmetic alive at once.
SIGNALS = """
#define PATIENCE (1 << 23)
#define HOST_PATIENCE (1 << 12)
int own_thread(void) { int id; asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id)); return id; }
uint draw(global uint* counter) {
  uint count;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], 0x7FFFFFFF;" : "=r"(count) : "l"(counter));
  return count;
}
uint acquire(global uint* counter) {
  uint count;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
void release(global uint* counter, bool fenced) {
  if (get_local_id(0) != GROUP - 1) return;  // In another warp than the one that polls.
  if (fenced) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
  else asm volatile("red.relaxed.gpu.global.add.u32 [%0], 1;" : : "l"(counter) : "memory");
}
void fence(void) { asm volatile("fence.acq_rel.gpu;" : : : "memory"); }
uint leave(global uint* counter) {
  uint count;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;" : "=r"(count) : "l"(counter) : "memory");
  return count;
}
uint acquire_from_host(global uint* flag) {
  uint raised;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(raised) : "l"(flag) : "memory");
  return raised;
}
void release_to_host(global uint* flag) {
  if (get_local_id(0) == 0) asm volatile("st.release.sys.global.u32 [%0], 1;" : : "l"(flag) : "memory");
}
void fetch_ahead(global const char* line) { asm volatile("prefetch.global.L2 [%0];" : : "l"(line)); }
"""

_CHAIN_SUPPORT = f"""
enum {{ {", ".join(ROW_FIELDS)} }};

// A wait that lasts for seconds gives up, reports it, and lets every other wait through.
void await_jobs(global uint* done, int count, global int* stalled) {{
  #pragma unroll 1
  for (int polls = 0; count > 0 && acquire(done) < (uint)count; ++polls)
    if (polls == PATIENCE) {{ *stalled = 1; atomic_or(done, 1u << 31); break; }}
}}

// The host may be held up for any time. The run then goes on without it, and is repeated.
void await_host(global uint* flag, volatile global int* repeat) {{
  #pragma unroll 1
  for (int polls = 0; !acquire_from_host(flag); ++polls)
    if (polls == HOST_PATIENCE || *repeat) {{ *repeat = 1; break; }}
}}

#define AWAIT \\
  if (get_local_id(0) == 0) {{ \\
    if (tile == job) await_jobs(done, row[JOBS_BEFORE] - first_job, FAULT + 1); \\
    if (tile + jobs >= tiles) following = draw(tickets); \\
  }} \\
  barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
"""

_HEADER = """(global char* arena, global const char* restrict weights, global char* host,
    uint all_fenced, uint status{parameters}) {{
  local long4 scratch[{quads}];
"""

_CHAIN = """\
  local uint table[{words}], drawn;
  global uint* tickets = (global uint*)(arena + counters);
  global uint* done = tickets + {line} / 4;
  global uint* gone = done + {line} / 4;
  if (get_local_id(0) == 0) drawn = draw(tickets);
  for (uint word = get_local_id(0); word < table_words; word += GROUP)
    table[word] = ((global const uint*)(weights + table_start))[word];
  barrier(CLK_LOCAL_MEM_FENCE);
  local const uint* row = table;
  for (uint ticket = first_job + drawn; ticket < end_job; ticket = first_job + drawn) {{
    while (ticket >= row[END_JOB]) row += row[LENGTH];
    const int job = ticket - row[FIRST_JOB], jobs = row[END_JOB] - row[FIRST_JOB], tiles = row[TILES];
    for (uint line = job * GROUP + get_local_id(0); line < row[AHEAD_LINES]; line += jobs * GROUP)
      fetch_ahead(weights + row[AHEAD] + line * {line});
    uint following = 0;
    bool doubt = false;
    int tile = job;
    do {{
      const int thread = own_thread();
      switch (row[KIND]) {{
{cases}
      }}
      tile += jobs;
    }} while (tile < tiles);
    if (doubt && !all_fenced) {{ FAULT[2] = 1; fence(); }}
    if (get_local_id(0) == 0) drawn = following;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    release(done, all_fenced || row[FENCED]);
  }}
  if (get_local_id(0) == GROUP - 1 && leave(gone) == get_num_groups(0) - 1) *tickets = *done = *gone = 0;
}}
"""


def prelude(target: OpenclTarget) -> str:
    parts = [f"#define GROUP {target.group}", "#define FAULT ((global int*)(arena + status))"]
    parts += [scalars.prelude(target), TENSOR_PRELUDE if target.tensor_cores else ""]
    return "\n".join([*parts, SIGNALS + _CHAIN_SUPPORT if target.chained else "#define AWAIT"])


def named(source: str, name: str) -> str:
    """Kernels are written without a name, so that equal ones have equal text."""
    return f"kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))\nvoid {name}{source}"


def _header(parameters: list[str], tasks: list[TileTask]) -> str:
    quads = max(1, *(ceil_div(task.scratch_bytes, 32) for task in tasks))
    return _HEADER.format(parameters="".join(f", uint {each}" for each in parameters), quads=quads)


def single_source(task: TileTask) -> str:
    header = _header([f"p{slot}" for slot in range(len(task.arguments))], [task])
    return f"{header}  const int thread = get_local_id(0), tile = get_group_id(0);\n{task.source}\n}}\n"


def chain_source(kinds: list[TileTask], words: int) -> str:
    cases = []
    for kind, task in enumerate(kinds):
        slots = range(len(task.arguments))
        arguments = "".join(f"  const uint p{slot} = row[{len(ROW_FIELDS) + slot}];\n" for slot in slots)
        cases.append(f"case {kind}: {{\n{arguments}{task.source}\n}} break;")
    header = _header(["table_start", "table_words", "counters", "first_job", "end_job"], kinds)
    return header + _CHAIN.format(words=max(words, TABLE_WORDS), line=LINE_BYTES, cases="\n".join(cases))


def _time(stage: Stage) -> float:
    return STAGE + max(task.microseconds for task in stage)


def batches_of(stages: list[Stage]) -> Iterator[list[Stage]]:
    """Runs of stages that are short enough to go to the device together."""
    batch: list[Stage] = []
    time = 0.0
    for stage in stages:
        stage_time = _time(stage)
        if batch and time + stage_time > BATCH_MICROSECONDS:
            yield batch
            batch, time = [], 0.0
        batch.append(stage)
        time += stage_time
    if batch:
        yield batch


def chains_of(stages: list[Stage]) -> list[list[Stage]]:
    """Runs of stages that each make one kernel: the quickest to compile of those with few enough launches."""
    cuts = [_cut(stages, most_bytes) for most_bytes in CHAIN_BYTES]
    allowed = max(len(cuts[0]), sum(map(_time, stages)) // CHAIN_MICROSECONDS)
    return min((chains for chains in cuts if len(chains) <= allowed), key=_compiling_cost)


def _compiling_cost(chains: list[list[Stage]]) -> int:
    programs = {frozenset(task.source for stage in chain for task in stage) for chain in chains}
    sizes = [sum(map(len, kinds)) for kinds in programs]
    return sum(size * (size + DOUBLING_BYTES) for size in sizes)


def _cut(stages: list[Stage], most_bytes: int) -> list[list[Stage]]:
    chains: list[list[Stage]] = []
    kinds: set[str] = set()
    words = nbytes = 0
    for stage in stages:
        sources = {task.source for task in stage}
        stage_words = sum(len(ROW_FIELDS) + len(task.arguments) for task in stage)
        added = sum(map(len, sources - kinds))
        too_long = added and (nbytes + added > most_bytes or len(kinds | sources) > MAX_CHAINED_KINDS)
        if not chains or too_long or words + stage_words > TABLE_WORDS:
            chains.append([])
            kinds, words, nbytes, added = set(), 0, 0, sum(map(len, sources))
        chains[-1].append(stage)
        kinds |= sources
        words += stage_words
        nbytes += added
    return chains
