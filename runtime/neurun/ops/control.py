"""Control flow. These operators name other subgraphs, which `compiler/graph/link.py` joins into one graph."""

from __future__ import annotations

from neurun.ops.base.operator import Operator, option

ANY = (0, None)


class ControlFlow(Operator, control_flow=True):
    pass


class If(ControlFlow, name="IF", code=118, tag=92, inputs=(1, None), outputs=ANY):
    then_subgraph_index: int = option(0, "int32", default=0)
    else_subgraph_index: int = option(1, "int32", default=0)


class While(ControlFlow, name="WHILE", code=119, tag=93, inputs=ANY, outputs=ANY):
    cond_subgraph_index: int = option(0, "int32", default=0)
    body_subgraph_index: int = option(1, "int32", default=0)


class Call(ControlFlow, name="CALL", code=31, tag=16, inputs=ANY, outputs=ANY):
    subgraph: int = option(0, "uint32", default=0)


class CallOnce(ControlFlow, name="CALL_ONCE", code=129, tag=103, inputs=0, outputs=0):
    init_subgraph_index: int = option(0, "int32", default=0)


class Composite(ControlFlow, name="STABLEHLO_COMPOSITE", code=206, tag2=21, inputs=ANY, outputs=ANY):
    """Runs as its decomposition, whatever its name and attributes say."""

    composite_name: str = option(0, "str", default="")
    decomposition_subgraph_index: int = option(1, "int32", default=0)
    composite_attributes: tuple[int, ...] = option(2, "uint8[]", default=())
    composite_attributes_format: int = option(3, "int8", default=0)
    composite_version: int = option(4, "int32", default=0)
