"""Under FP16_ENABLE=1, keeps in float16 the tensors that convolutions and products would round anyway."""

from __future__ import annotations

from collections.abc import Iterable

from neurun.ir.expr import Expr, rewrite
from neurun.ir.primitives import Primitive, Scatter, Sliding, Store
from neurun.ir.tensor import F16, F32, Tensor
from neurun.ir.view import View


def with_halved_operands(primitives: list[Primitive], external: Iterable[Tensor]) -> list[Primitive]:
    scattered = (each.stores[0].view.tensor for each in primitives if isinstance(each, Scatter))
    kept = {*external, *scattered}
    halves: dict[Tensor, Tensor] = {}
    for primitive in reversed(primitives):
        if not isinstance(primitive, Sliding) or primitive.dtype != F32:
            continue
        # A pool rounds nothing itself, so it follows its result.
        if "weights" in primitive.operands or all(view.tensor in halves for view in primitive.writes()):
            for view in primitive.operands.values():
                tensor = view.tensor
                is_whole = view.distinct >= tensor.size
                if is_whole and tensor.dtype == F32 and tensor.data is None and tensor not in kept:
                    halves.setdefault(tensor, Tensor(tensor.shape, F16, tensor.name))
    return [_with_halves(each, halves) for each in primitives]


def _with_halves(primitive: Primitive, halves: dict[Tensor, Tensor]) -> Primitive:
    def halved(view: View) -> View:
        return view._replace(tensor=halves.get(view.tensor, view.tensor))

    def widened(expr: Expr) -> Expr:
        if isinstance(expr.value, View) and expr.value.tensor in halves:
            return Expr(expr.op, F16, expr.args, halved(expr.value)).cast(F32)
        return expr

    values = rewrite((value for _, value in primitive.stores), widened)
    targets = map(halved, primitive.writes())
    stores = tuple(Store(view, value.cast(view.dtype)) for view, value in zip(targets, values, strict=True))
    return primitive.replaced(
        stores=stores, **{name: halved(view) for name, view in primitive.operands.items()}
    )
