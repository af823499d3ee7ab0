"""8-bit products on Intel's matrix unit, from the weights as they are packed for VNNI."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product

import numpy as np

from neurun.backend.cpu.codegen.epilogue import finish_rows, stored_rows
from neurun.backend.cpu.codegen.evaluation import locate
from neurun.backend.cpu.codegen.gemm.microkernel import Blocking, Microkernel, Prefetch
from neurun.backend.cpu.codegen.gemm.tiles import MATRIX_ROWS, MATRIX_SUMS, matrix_k
from neurun.backend.cpu.codegen.loops import nest
from neurun.backend.cpu.llvm.builder import Function
from neurun.backend.cpu.llvm.values import Pointer, Value
from neurun.ir.tensor import I8, I32, U8

SOURCES, WEIGHTS = (4, 5), (6, 7)  # Registers. The sums have those before them.
ROW_BYTES = 64


class MatrixUnit:
    """Eight registers, each of up to 16 rows of 64 bytes. Strides are in bytes."""

    def __init__(self, f: Function, height: int, k: int) -> None:
        """For products of (height, k) and (k, 16)."""
        self.f = f
        self.shapes = [(height, ROW_BYTES)] * MATRIX_SUMS + [(height, k)] * 2 + [(k // 4, ROW_BYTES)] * 2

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
    return MatrixUnit(f, height - _tops(height)[-1], matrix_k(blocking.k_shape[-1]))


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

    @property
    def iterations_per_prefetch(self) -> int:
        return matrix_k(self.blocking.k_shape[-1]) // 4

    def emit(self, prefetch: Prefetch) -> None:
        """The unit has few registers for sums, so it goes through K once for each group of vectors."""
        lanes, tops, unit = self.blocking.lanes, _tops(self.height), _unit(self.f, self.height, self.blocking)
        pitch, across = self.vectors * lanes, MATRIX_SUMS // len(tops)
        totals = self.f.local(I32, self.height * pitch)
        for first in range(0, self.vectors, across):
            places = product(range(first, min(self.vectors, first + across)), range(len(tops)))
            sums = {(vector, half): half * across + vector % across for vector, half in places}
            for register in sums.values():
                unit.clear(register)
            self._add_all(unit, sums, None if first else prefetch)
            for (vector, half), register in sums.items():
                unit.store(register, totals.at(tops[half] * pitch + vector * lanes), pitch * I32.itemsize)
        rows = stored_rows(totals, self.height, pitch, lanes)
        finished = ((row, self.finished_row(row, vectors)) for row, vectors in rows)
        finish_rows(self.frame, self.kernel, self.origin, finished, self.width)

    def _add_all(self, unit: MatrixUnit, sums: dict[tuple[int, int], int], prefetch: Prefetch | None) -> None:
        """`sums` gives the register for each vector of columns and half of the rows."""
        (*outer, extent), source, rank = self.blocking.k_shape, self.gemm.source, len(self.origin)
        k, stride, (first, _) = matrix_k(extent), source.strides[rank - 2], min(sums)
        for *taps, part in nest(self.f, (*outer, extent // k)):
            iteration = self.extent_number(taps) * self.blocking.extent_iterations + part * (k // 4)
            if prefetch:
                prefetch(iteration)
            rows = locate(self.source, source.strides[rank:], taps).at(part * k)
            for (vector, half), register in sums.items():
                if vector == first:
                    unit.load(SOURCES[half], rows.at(_tops(self.height)[half] * stride), stride)
                if not half:
                    panel = self.weights.at(iteration * self.weights_per_iteration).at(vector * ROW_BYTES)
                    unit.load(WEIGHTS[vector % 2], panel, self.weights_per_iteration)
                unit.multiply(register, SOURCES[half], WEIGHTS[vector % 2], source.dtype == I8)
