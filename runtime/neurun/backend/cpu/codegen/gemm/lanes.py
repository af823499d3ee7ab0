"""Microkernels that load a whole vector of each row, and so take several K iterations in a loop body."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from neurun.backend.cpu.codegen.dots import multiply_matrices, with_signedness
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel
from neurun.backend.cpu.llvm.values import Pointer, Value
from neurun.backend.cpu.primitives import Gemm
from neurun.backend.cpu.target import Target
from neurun.ir.tensor import I32, I64
from neurun.ir.view import ceil_div

MOST_HELD = 4  # Vectors of weights.
SPARE = 2  # Registers, without which LLVM would move sums about.


class LaneMicrokernel(Microkernel):
    """A multiply-add takes one lane of a row's vector, so nothing is broadcast."""

    @classmethod
    def body_length(cls, blocking: Blocking, gemm: Gemm, target: Target) -> int:
        length = target.vector_bytes // (blocking.k_per_iteration * gemm.source.dtype.itemsize)
        return min(length, 4) if target.is_armv7 else length  # Its instructions name only four lanes.

    def body_size(self, sums: list[Value]) -> int:
        return len(sums) * self.iterations_per_body

    def row_vectors(self, source: Pointer) -> list[Value]:
        size = self.iterations_per_body * self.blocking.k_per_iteration
        return [with_signedness(self.blocking.dot, row.load(size)) for row in self.rows(source)]

    def short_rows(self, source: Pointer) -> list[Value]:
        """Vectors that start with a single K iteration."""
        dot, size = self.blocking.dot, self.blocking.k_per_iteration
        real, length = min(size, self.blocking.k_shape[-1]), self.iterations_per_body * size
        if dot.group > 1 and real == size:  # LLVM would take a few bytes one by one.
            words = (row.of(I32).load(size // 4).resized(self.blocking.lanes) for row in self.rows(source))
            rows = [each.bitcast(source.dtype) for each in words]
        else:
            rows = [row.load(size, real).resized(length) for row in self.rows(source)]
        return [with_signedness(dot, self.f.delayed(row)) for row in rows]

    def body(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        self.multiply_rows(sums, self.row_vectors(source), weights, self.iterations_per_body)

    def iteration(self, sums: list[Value], source: Pointer, weights: Pointer, repeated: int = 0) -> None:
        self.multiply_rows(sums, self.short_rows(source), weights, 1, repeated)

    def multiply_rows(
        self, sums: list[Value], rows: list[Value], weights: Pointer, iterations: int, repeated: int = 0
    ) -> None:
        dot = self.blocking.dot
        operands = [[self._lane(row, lane) for row in rows] for lane in range(iterations)]
        self.stream_weights(sums, operands, weights, lambda *values: dot.apply(self.frame.target, *values))

    def _lane(self, row: Value, lane: int) -> Value:
        if self.iterations_per_body == 1:
            return row
        words = row if self.blocking.dot.group == 1 else row.bitcast(I32)
        return words.pick([lane] * self.blocking.lanes).bitcast(row.dtype)

    def stream_weights(
        self,
        sums: list[Value],
        operands: Sequence[Sequence[Value]],
        weights: Pointer,
        apply: Callable[[Value, Value, Value], Value],
    ) -> None:
        """`operands` are each K iteration's rows. The weights pass through the registers that are left.

        The order is fixed here, since LLVM would load them all early, and spill sums to make room.
        """
        target = self.frame.target
        free = target.registers - len(sums) * (1 + bool(self.gemm.scales)) - self.height - SPARE
        free -= self.height * self.blocking.dot.mixes_lanes  # For the products.
        ahead = int(target.core.in_order)  # Such a core would wait for a load just before its use.
        # Each widening product is a chain of three instructions, and needs a few others beside it.
        most = ceil_div(MOST_HELD, self.height) if self.blocking.dot.mixes_lanes else MOST_HELD
        held = min(max(1, free // (1 + ahead)), most)
        steps = [(iteration, vector) for iteration in range(len(operands)) for vector in range(self.vectors)]
        groups = [steps[first : first + held] for first in range(0, len(steps), held)]
        loaded: dict[tuple[int, int], Value] = {}
        for number, group in enumerate(groups):
            for iteration, vector in (step for each in groups[number : number + 1 + ahead] for step in each):
                if (iteration, vector) not in loaded:
                    start = weights.at(iteration * self.weights_per_iteration)
                    loaded[iteration, vector] = self.weight_vector(start, vector)
            changed = set()
            for iteration, vector in group:
                weight = self.f.delayed(loaded[iteration, vector]) if ahead else loaded[iteration, vector]
                for row, values in enumerate(operands[iteration]):
                    place = row * self.vectors + vector
                    sums[place] = apply(sums[place], values, weight)
                    changed.add(place)
            self.hold(sums, sorted(changed))


class RowPairMicrokernel(LaneMicrokernel):
    """With i8mm, a vector of sums is two rows by two columns. Its weights lie as for a split-K of 2."""

    name = "i8mm product"

    @property
    def starts_from_bias(self) -> bool:
        return True

    def initial(self) -> list[Value]:
        if not (bias := self.gemm.bias):
            return [self.zeros] * ceil_div(self.height, 2) * self.vectors
        columns = [
            _zipped([self.by_column(bias, row, vector // 2) for row in range(self.height)], vector % 2)
            for vector in range(self.vectors)
        ]
        return [start for pair in zip(*columns, strict=True) for start in pair]

    def finished(self, sums: list[Value]) -> list[list[Value]]:
        pairs = [sums[self.places(row // 2)] for row in range(self.height)]
        return [_zipped(pair, row % 2) for row, pair in enumerate(pairs)]

    def body(self, sums: list[Value], source: Pointer, weights: Pointer) -> None:
        rows, lower, upper = self.row_vectors(source), list[Value](), list[Value]()
        for pair in (rows[first : first + 2] for first in range(0, self.height, 2)):
            upper += _zipped(pair, 1)
            self.f.keep_order(upper[-1:])  # The lower halves are then joined in place.
            lower += _zipped([self.f.delayed(pair[0]), *pair[1:]], 0)
            self.f.keep_order(lower[-1:])
        self.stream_weights(sums, [lower, upper], weights, multiply_matrices)

    def iteration(self, sums: list[Value], source: Pointer, weights: Pointer, repeated: int = 0) -> None:
        self.stream_weights(sums, [_zipped(self.short_rows(source), 0)], weights, multiply_matrices)


def _zipped(vectors: Sequence[Value], half: int) -> list[Value]:
    """Joins the same half of each two neighbours."""
    wide = [vector.bitcast(I64) for vector in vectors]
    pairs = [(wide[n], wide[min(n + 1, len(wide) - 1)]) for n in range(0, len(wide), 2)]
    return [first.pick([half, half + 2], second).bitcast(vectors[0].dtype) for first, second in pairs]
