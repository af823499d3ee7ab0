"""Writes an exported model's C header."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from string import Template

from neurun.backend.cpu.runtime.records import CACHE_LINE
from neurun.export.interface import BAD_ARGUMENT, Interface
from neurun.export.plans import byte_size
from neurun.records import TensorInfo

# Their numbers are part of the interface: add to the end.
_TYPES = "float32 int32 uint8 int64 bool int16 int8 float16 float64 uint16 uint32 uint64 complex64 complex128"

_NO_TENSOR = "{{NULL, NNPKG_FLOAT32, 0, 0, NULL, 0, NULL, NULL, 0}}"  # C has no empty array.

_HEADER = Template("""\
/* Written by `nnpkg export`, for $target. Link with lib$name.so or lib$name.a. */
#ifndef ${NAME}_EXPORTED_H
#define ${NAME}_EXPORTED_H

#include <stddef.h>
#include <stdint.h>

#ifndef NNPKG_EXPORTED_TYPES
#define NNPKG_EXPORTED_TYPES
typedef enum {
$types
} nnpkg_type;

typedef struct {
    const char *name;
    nnpkg_type type;
    size_t bytes;
    size_t rank;
    const size_t *shape;
    /* real = (stored - zero_point) * scale. There is no scale, one, or one for each place on `axis`. */
    size_t scale_count;
    const float *scales;
    const int64_t *zero_points;
    size_t axis;
} nnpkg_tensor;

typedef struct {
    const char *name;
    size_t input_count;
    const nnpkg_tensor *inputs;
    size_t output_count;
    const nnpkg_tensor *outputs;
} nnpkg_signature;
#endif

#define ${NAME}_MAX_THREADS $threads
#define ${NAME}_MEMORY_BYTES $memory
#define ${NAME}_MEMORY_ALIGNMENT $alignment
#define ${NAME}_BAD_ARGUMENT $bad_argument

$tensors

#ifdef __cplusplus
extern "C" {
#endif

/* Whether this processor has the features that the model was exported for. */
int ${name}_supported(void);

/* A context that runs on up to so many threads; with 0, on every core. NULL if the processor is not
   supported or memory runs out. One thread at a time may use a context; several contexts run at once. */
void *${name}_create(int threads);

/* A context in your memory, which uses no heap and starts no thread. NULL if the processor is not supported,
   or the memory has fewer than ${NAME}_MEMORY_BYTES or is not aligned to ${NAME}_MEMORY_ALIGNMENT. */
void *${name}_create_in(void *memory, size_t bytes);

/* Takes a pointer for each of ${name}_inputs and ${name}_outputs. No output may overlap another tensor.
   Gives 0; ${NAME}_BAD_ARGUMENT for a null model; or -1 - N if operator N met an index or a divisor that is
   out of range, after which the state must be reset. */
int ${name}_run(void *model, const void *const *inputs, void *const *outputs);

/* The same for any place in ${name}_signatures, which share the state. ${name}_run runs the first. */
int ${name}_run_signature(void *model, int signature, const void *const *inputs, void *const *outputs);

/* Returns the variables to their initial values. */
void ${name}_reset(void *model);

/* Ends the context's threads, and frees what ${name}_create took. */
void ${name}_destroy(void *model);

#ifdef __cplusplus
}
#endif

#endif
""")


def header(interface: Interface, name: str, target_name: str) -> str:
    return _HEADER.substitute(
        name=name,
        NAME=name.upper(),
        target=target_name,
        types=",\n".join(f"    NNPKG_{each.upper()}" for each in _TYPES.split()),
        threads=interface.program.threads,
        memory=interface.memory_bytes,
        alignment=CACHE_LINE,
        bad_argument=BAD_ARGUMENT,
        tensors="\n".join(_signatures(interface, name)),
    )


def _string(text: str) -> str:
    """Octal escapes end after three digits, and leave no trigraph, comment or quote."""
    plain = re.sub(
        rb"[^\w :;,./-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="surrogatepass")
    )
    return f'"{plain.decode()}"'


def _array(lines: list[str], kind: str, name: str, items: Iterable[object]) -> str:
    """Defines it unless it is empty, which C forbids, and gives a pointer to it."""
    if not (listed := ", ".join(map(str, items))):
        return "NULL"
    lines.append(f"static const {kind} {name}[] = {{{listed}}};")
    return name


def _tensors(infos: Sequence[TensorInfo], name: str) -> list[str]:
    lines, rows = list[str](), []
    for position, info in enumerate(infos):
        quantization = info.quantization if info.dtype.kind in "iu" else None
        scales, zeros = (
            (quantization.scales.flat, quantization.zero_points.flat) if quantization else ((), ())
        )
        fields = [
            *(_string(info.name), f"NNPKG_{info.dtype.name.upper()}", byte_size(info.shape, info.dtype)),
            *(len(info.shape), _array(lines, "size_t", f"{name}{position}_shape", info.shape), len(scales)),
            _array(lines, "float", f"{name}{position}_scales", (f"{scale:.8e}f" for scale in scales)),
            _array(lines, "int64_t", f"{name}{position}_zero_points", zeros),
            quantization.axis if quantization and not quantization.per_tensor else 0,
        ]
        rows.append(f"    {{{', '.join(map(str, fields))}}},")
    if not rows:
        return [f"static const nnpkg_tensor {name}s[1] = {_NO_TENSOR};"]
    return [*lines, f"static const nnpkg_tensor {name}s[] = {{", *rows, "};"]


def _signatures(interface: Interface, name: str) -> Iterator[str]:
    entries, rows = interface.program.entries, []
    for side, infos in (("INPUT", entries[0].inputs), ("OUTPUT", entries[0].outputs)):
        yield f"#define {name.upper()}_{side}_COUNT {len(infos)}"
        for position, info in enumerate(infos):
            yield f"#define {name.upper()}_{side}{position}_BYTES {byte_size(info.shape, info.dtype)}"
    yield f"#define {name.upper()}_SIGNATURE_COUNT {len(entries)}"
    for number, (signature, inputs, outputs, _) in enumerate(entries):
        prefix = f"{name}_signature{number}" if number else name
        yield from ("", *_tensors(inputs, f"{prefix}_input"), *_tensors(outputs, f"{prefix}_output"))
        rows.append(
            f"    {{{_string(signature)}, {len(inputs)}, {prefix}_inputs, {len(outputs)}, {prefix}_outputs}},"
        )
    yield from ("", f"static const nnpkg_signature {name}_signatures[] = {{", *rows, "};")
