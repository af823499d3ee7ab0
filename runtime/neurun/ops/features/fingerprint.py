"""FarmHash's Fingerprint64, which defines LSH_PROJECTION. The packages that offer it need a C++ compiler."""

from __future__ import annotations

import struct

_K0, _K1, _K2 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F
_MASK = 2**64 - 1


def _rotate(value: int, bits: int) -> int:
    value &= _MASK
    return (value >> bits | value << (64 - bits)) & _MASK


def _mix(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _pair(first: int, second: int, factor: int) -> int:
    return _mix((second ^ _mix((first ^ second) * factor)) * factor) * factor & _MASK


def _words(data: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(data) // 8}Q", data)


def _short(data: bytes) -> int:
    size, factor = len(data), _K2 + 2 * len(data)
    if size < 4:
        return (
            _mix((data[0] + (data[size // 2] << 8)) * _K2 ^ (size + (data[-1] << 2)) * _K0) * _K2
            if size
            else _K2
        )
    if size < 8:
        first, last = struct.unpack("<2I", data[:4] + data[-4:])
        return _pair(size + (first << 3), last, factor)
    if size <= 16:
        first, last = _words(data[:8] + data[-8:])
        first += _K2
        return _pair(_rotate(last, 37) * factor + first, (_rotate(first, 25) + last) * factor, factor)
    a, b, d, c = _words(data[:16] + data[-16:])
    a, c = a * (_K1 if size <= 32 else _K2), c * factor
    y = _rotate(a + b, 43) + _rotate(c, 30) + d * _K2
    z = _pair(y, a + _rotate(b + _K2, 18) + c, factor)
    if size <= 32:
        return z
    e, f, g, h = _words(data[16:32] + data[-32:-16])
    e, g, h = e * factor, (y + g) * factor, (z + h) * factor
    return _pair(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, factor)


def _weak(words: tuple[int, ...], first: int, second: int) -> tuple[int, int]:
    start = first + words[0]
    total = start + words[1] + words[2]
    return (total + words[3]) & _MASK, (
        _rotate(second + start + words[3], 21) + _rotate(total, 44) + start
    ) & _MASK


def _long(data: bytes) -> int:
    y = 81 * _K1 + 113
    x, z, v, w = 81 * _K2 + _words(data[:8])[0], _mix(y * _K2 + 113) * _K2, (0, 0), (0, 0)
    factor, weight = _K1, 1
    for start in range(0, len(data), 64):
        if start + 64 >= len(data):  # The last block is the last 64 bytes, and is mixed a little differently.
            start, factor, weight = len(data) - 64, _K1 + ((z & 0xFF) << 1), 9
            w = (w[0] + ((len(data) - 1) & 63), w[1])
            v = (v[0] + w[0], v[1])
            w = (w[0] + v[0], w[1])
        words = _words(data[start : start + 64])
        x = _rotate(x + y + v[0] + words[1], 37) * factor ^ w[1] * weight
        y = _rotate(y + v[1] + words[6], 42) * factor + v[0] * weight + words[5]
        z = _rotate(z + w[0], 33) * factor
        v, w = _weak(words[:4], v[1] * factor, x + w[0]), _weak(words[4:], z + w[1], y + words[2])
        x, z = z, x
    return _pair(_pair(v[0], w[0], factor) + _mix(y) * _K0 + z, _pair(v[1], w[1], factor) + x, factor)


def fingerprint64(data: bytes) -> int:
    """The fingerprint, as a signed integer."""
    value = _short(data) if len(data) <= 64 else _long(data)
    return ((value + 2**63) & _MASK) - 2**63
