from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import click

import neurun
from neurun import analysis
from nnpackage_run import files, flags
from nnpackage_run.plugins import load_plugins
from nnpackage_run.terminal import counted, show, show_json, table

SHOWN_INDICES = 8


@click.command()
@click.argument("path", metavar="PACKAGE")
@flags.signature_option
@flags.plugin_option
@flags.json_flag
def inspect(path: str, signature: str | None, plugins: tuple[str, ...], as_json: bool) -> None:
    """Describe a package or model, and say what each backend cannot run."""
    files.require(path)
    load_plugins(plugins)
    description = analysis.describe(path, signature=signature)
    if not as_json:
        show(*_lines(description))
        return
    tensors = {side: list(map(_tensor_json, getattr(description, side))) for side in ("inputs", "outputs")}
    backends = [
        support._asdict() | {"refusals": [refusal._asdict() for refusal in support.refusals]}
        for support in description.backends
    ]
    show_json(description._asdict() | tensors | {"backends": backends})


def _tensor_json(info: neurun.TensorInfo) -> dict[str, Any]:
    fields = info._asdict() | {"dtype": _type_name(info)}
    if (quantization := info.quantization) is not None:
        fields["quantization"] = {
            "scales": quantization.scales.tolist(),
            "zero_points": quantization.zero_points.tolist(),
            "axis": quantization.axis,
        }
    return fields


def _type_name(info: neurun.TensorInfo) -> str:
    return "string" if info.dtype.kind == "O" else info.dtype.name


def _tensor_row(side: str, position: int, info: neurun.TensorInfo) -> tuple[str, ...]:
    shape, quantization = str(list(info.shape)), info.quantization
    if info.signature and -1 in info.signature:
        shape += f", declared {list(info.signature)}"
    if quantization is None:
        scales = ""
    elif quantization.per_tensor:
        scales = f"scale {quantization.scale:.8g}, zero point {quantization.zero_point}"
    else:
        scales = f"{quantization.scales.size} scales on axis {quantization.axis}"
    return f"{side} {position}", info.name, _type_name(info), shape, scales


def _lines(description: analysis.ModelSummary) -> Iterator[str]:
    sides = {"input": description.inputs, "output": description.outputs}
    rows = [_tensor_row(side, i, info) for side, infos in sides.items() for i, info in enumerate(infos)]
    yield from table(("", "name", "type", "shape", "quantisation"), rows)
    for name, ends in description.signatures.items():
        yield f"signature {name}: ({', '.join(ends['inputs'])}) -> ({', '.join(ends['outputs'])})"

    yield ""
    yield from table(("operator", "count"), description.operators.items())
    yield ""
    yield (
        f"{counted(sum(description.operators.values()), 'operator')}, "
        f"{description.multiply_adds:,} multiply-adds ({description.integer_multiply_adds:,} on integers), "
        f"{description.weight_bytes:,} bytes of weights"
    )
    yield ""
    for support in description.backends:
        if support.problem:
            yield f"{support.backend}: unavailable: {support.problem}"
        elif not support.refusals:
            yield f"{support.backend}: runs every operator"
        else:
            yield f"{support.backend}: cannot run {counted(len(support.refusals), 'operator')}"
        alike = defaultdict(list)
        for refusal in support.refusals:
            alike[refusal.op, refusal.reason].append(f"@{refusal.index}")
        for (op, reason), indices in alike.items():
            more = f" and {len(indices) - SHOWN_INDICES} more" if len(indices) > SHOWN_INDICES else ""
            yield f"  {op} {' '.join(indices[:SHOWN_INDICES])}{more}: {reason}"
