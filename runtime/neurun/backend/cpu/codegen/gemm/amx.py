"""8-bit products on Intel's matrix unit, from the weights as they are packed for VNNI."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from neurun.backend.cpu.codegen.epilogue import finish_rows, stored_rows
from neurun.backend.cpu.codegen.evaluation import locate
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel
from neurun.backend.cpu.codegen.gemm.prefetch import Prefetcher
from neurun.backend.cpu.codegen.gemm.tiles import MATRIX_ROWS, MATRIX_SUMS, matrix_depth
from neurun.backend.cpu.codegen.loops import nest
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.ir.tensor import I8, I32, U8
from neurun.ir.view import ceil_div

SOURCES, WEIGHTS = (4, 5), (6, 7)  # Registers. The sums have those before them.
ROW_BYTES = 64


class MatrixUnit:
    """Eight registers, each of up to 16 rows of 64 bytes. Strides are in bytes."""

    def __init__(self, f: Function, height: int, depth: int) -> None:
        """For products of (height, depth) and (depth, 16)."""
        self.f = f
        self.shapes = (
            [(height, ROW_BYTES)] * MATRIX_SUMS + [(height, depth)] * 2 + [(depth // 4, ROW_BYTES)] * 2
        )

    def configure(self) -> None:
        """The record holds the palette, then from byte 16 each register's width, and from 48 its height."""
        record, place = np.zeros(64, U8), self.f.local(U8, 64)
        record[0], (record[48:56], record[16:32:2]) = 1, zip(*self.shapes, strict=True)
        place.store(self.f.vector(record.tolist(), U8))
        self.f.perform("llvm.x86.ldtilecfg", place)

    def _do(self, name: str, registers: list[int], *operands: Pointer | Value) -> None:
        self.f.perform(f"llvm.x86.{name}", *(self.f.constant(n, I8) for n in registers), *operands)

    def clear(self, register: int) -> None:
        self._do("tilezero", [register])

    def load(self, register: int, start: Pointer, stride: int) -> None:
        self._do("tileloadd64", [register], start, self.f.constant(stride))

    def store(self, register: int, start: Pointer, stride: int) -> None:
        self._do("tilestored64", [register], start, self.f.constant(stride))

    def multiply(self, sums: int, source: int, weights: int, signed: bool) -> None:
        self._do("tdpbssd" if signed else "tdpbusd", [sums, source, weights])

    def release(self) -> None:
        """Spares the system saving the registers, and the core its lower clock."""
        self._do("tilerelease", [])


def _tops(height: int) -> list[int]:
    """Where a tile's one or two registers of rows start. Two overlap by a row if the height is odd."""
    return [0] if height <= MATRIX_ROWS else [0, height // 2]


def _unit(f: Function, height: int, blocking: Blocking) -> MatrixUnit:
    return MatrixUnit(f, height - _tops(height)[-1], matrix_depth(blocking.depth[-1]))


class AmxMicrokernel(Microkernel):
    """All of a kernel's tiles have one height, so that the unit is shaped once."""

    name = "AMX product"

    @staticmethod
    @contextmanager
    def prepared(f: Function, height: int, blocking: Blocking) -> Iterator[None]:
        unit = _unit(f, height, blocking)
        unit.configure()
        yield
        unit.release()

    @property
    def starts_from_bias(self) -> bool:
        return False

    def emit(self, prefetcher: Prefetcher, row_unit: Index, column_unit: Index) -> None:
        lanes, tops, depth = self.blocking.lanes, _tops(self.height), matrix_depth(self.blocking.depth[-1])
        source, rank, pitch = self.product.source, len(self.origin), self.vectors * lanes
        prefetch = prefetcher.of_tile(row_unit, column_unit, self.weights, self.step_stride, depth // 4)
        totals, across = self.f.local(I32, self.height * pitch), MATRIX_SUMS // len(tops)
        unit = _unit(self.f, self.height, self.blocking)
        for group in range(ceil_div(self.vectors, across)):
            vectors = range(group * across, min(self.vectors, (group + 1) * across))
            sums = {
                (half, vector): half * across + vector % across
                for vector in vectors
                for half in range(len(tops))
            }
            for register in sums.values():
                unit.clear(register)
            for *taps, part in nest(self.f, (*self.blocking.depth[:-1], self.blocking.depth[-1] // depth)):
                step = self.run_number(taps) * self.steps + part * (depth // 4)
                if not group:
                    prefetch(step)
                rows = locate(self.source, source.strides[rank:], taps).at(part * depth)
                for (half, vector), register in sums.items():
                    if vector == vectors[0]:
                        stride = source.strides[rank - 2]
                        unit.load(SOURCES[half], rows.at(tops[half] * stride), stride)
                    if not half:
                        panel = self.weights.at(step * self.step_stride).at(vector * ROW_BYTES)
                        unit.load(WEIGHTS[vector % 2], panel, self.step_stride)
                    unit.multiply(register, SOURCES[half], WEIGHTS[vector % 2], source.dtype == I8)
            for (half, vector), register in sums.items():
                unit.store(register, totals.at(tops[half] * pitch + vector * lanes), pitch * I32.itemsize)
        sums_by_row = stored_rows(totals, self.height, pitch, lanes)
        finish_rows(
            self.frame,
            self.kernel,
            self.origin,
            ((row, self.finished(row, each)) for row, each in sums_by_row),
            self.width,
        )
