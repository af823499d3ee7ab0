"""Past a limit, the command must refuse within two seconds and one gibibyte."""

import resource
import subprocess
import sys
from pathlib import Path

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as fb

from neurun import limits
from neurun.errors import LimitError
from neurun.frontend.circle import write_model
from neurun.ir.graph import Model
from neurun.ir.tensor import F32
from neurun.ops.control import Call
from neurun.ops.movement.patterns import Fill
from neurun.ops.movement.shaping import BroadcastTo
from neurun.ops.table import OPERATORS
from tests.support.models import Builder, single_op_model, tensor

CAP = 2**30


def many_operators():
    builder, graph, model = flatbuffers.Builder(), fb.SubGraphT(), fb.ModelT()
    offset = fb.OperatorT().Pack(builder)
    repeated = fb.OperatorT()
    repeated.Pack = lambda _: offset
    graph.operators, model.subgraphs = [repeated] * (limits.MAX_OPERATORS + 1), [graph]
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def nested_calls(depth, calls):
    graphs = []
    for level in range(depth + 1):
        builder = Builder()
        value = builder.input((1,))
        for _ in range(calls):
            op = Call(subgraph=level + 1) if level < depth else OPERATORS["NEG"]()
            value = builder.add(op, value, output=tensor((1,)), infer=False)
        graphs.append(builder.graph(value))
    return write_model(Model(graphs))


def large_arena():
    builder = Builder()
    value = builder.input(())
    return write_model(builder.model(*(builder.add(Fill(), [2**26], value) for _ in range(8))))


CASES = {
    "the number of operators is": many_operators,
    "its rank is 17": lambda: write_model(single_op_model(OPERATORS["NEG"](), tensor((1,) * 17))),
    "input 'input0' needs": lambda: write_model(single_op_model(OPERATORS["NEG"](), tensor((2**15, 2**15)))),
    "(FILL) needs": lambda: write_model(single_op_model(Fill(), [2**15, 2**15], 1.0)),
    "(BROADCAST_TO) needs": lambda: write_model(
        single_op_model(BroadcastTo(), tensor(()), [0, 2**30, 2**30])
    ),
    "running the model needs": large_arena,
    "the depth of subgraphs": lambda: nested_calls(limits.MAX_SUBGRAPH_DEPTH + 2, 1),
    "once calls are inlined": lambda: nested_calls(30, 2),
}


@pytest.mark.parametrize("problem", CASES)
def test_a_model_past_a_limit_is_refused_quickly(problem, tmp_path):
    (path := tmp_path / "model.circle").write_bytes(CASES[problem]())
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    result = subprocess.run(
        [Path(sys.executable).with_name("nnpackage_run"), path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP)),
        capture_output=True,
        text=True,
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert (result.returncode, len(result.stderr.splitlines())) == (255, 1), result.stderr
    assert problem in result.stderr
    assert after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime < 2


def test_shapes_at_the_limits_pass(monkeypatch):
    monkeypatch.setattr(limits, "available_memory", lambda: 2**33)
    limits.check_shape("x", (1,) * (limits.MAX_RANK - 1) + (limits.MAX_DIMENSION,), F32.itemsize)
    with pytest.raises(LimitError, match="a dimension of x"):
        limits.check_shape("x", (limits.MAX_DIMENSION + 1,), 1)


def test_the_page_states_each_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    for name, value in vars(limits).items():
        assert not name.startswith("MAX_") or f"| {value:,} |" in page, name
