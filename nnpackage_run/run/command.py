"""The command line of `nnpackage_run`, in the spellings of every upstream generation."""

from __future__ import annotations

from typing import Any

import click

import neurun
from nnpackage_run import flags
from nnpackage_run.errors import UsageError
from nnpackage_run.process import program_name, stop_after
from nnpackage_run.run.options import Options
from nnpackage_run.sessions import chosen_board

SWITCHES = ("-m", "--mem_poll", "-g", "--gpumem_poll", "-p", "--write_report")
BOOLEAN_WORDS = ("0", "1", "true", "false", "yes", "no", "on", "off")

EPILOG = """\b
Placement comes from the environment, then from the package's config file:
  BACKENDS="opencl;cpu"            backends in order of preference (default: cpu)
  OP_BACKEND_ALLOPS=reference      one backend for all that it can run
  OP_BACKEND_Conv2D=srcn           one kind of operator
  OP_BACKEND_MAP="0=cpu;7=opencl"  operators by index
  NUM_THREADS=2                    default: the cores this process may use

\b
Exit status: 0 success, 1 usage or a missing file, 3 outputs differ, 255 failed.
See also `nnpkg --help`: diff, test, verify, compare, inspect, pack, generate, backends, cache.
"""


class _SwitchCommand(click.Command):
    """Upstream's switches once needed a value (`-m 1 pkg`) and now take none (`-m pkg`)."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        explicit = []
        for position, token in enumerate(args):
            if token == "--":
                explicit += args[position:]
                break
            explicit.append(token)
            following = "".join(args[position + 1 : position + 2])
            if token in SWITCHES and following.lower() not in BOOLEAN_WORDS:
                explicit.append("1")
        return super().parse_args(ctx, explicit)


def _switch(*names: str, help: str) -> Any:
    return click.option(*names, type=bool, default=False, metavar="[0|1]", help=help)


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        name = "onert_run" if program_name() == "onert_run" else "nnpkg_run"
        print(f"{name} (nnfw runtime: v{neurun.__version__})")
        context.exit()


_input_shapes = flags.IndexedList(shapes=True, word=flags.FROM_FILE)


@click.command(cls=_SwitchCommand, context_settings=flags.HELP, epilog=EPILOG)
@click.argument("positional", metavar="PACKAGE", required=False)
@click.option(
    "--nnpackage",
    "--modelfile",
    "--path",
    "named",
    multiple=True,
    metavar="PATH",
    help="Other ways to give PACKAGE.",
)
@flags.optional(
    "--load", "-l", metavar="PATH", help="Read samples from .h5, .npz, .npy, an image or a folder."
)
@flags.image_options
@flags.optional("--labels", metavar="FILE", help="The class of each sample; report top-1 and top-5.")
@flags.optional("--load:raw", "load_raw", metavar="PREFIX", help="Read inputs from PREFIX.0, PREFIX.1...")
@flags.seed_option
@click.option("--fixed_input", is_flag=True, help="Accepted; random inputs are always drawn once.")
@flags.optional("--dump", "-d", metavar="FILE", help="Write the last run's outputs to HDF5, or to .npz.")
@flags.optional("--dump:raw", "dump_raw", metavar="PREFIX", help="Write outputs to PREFIX.0, PREFIX.1...")
@flags.optional("--dump_input", metavar="FILE", help="Write the inputs that were used.")
@flags.optional("--dump_input:raw", "dump_input_raw", metavar="PREFIX", help="The same, as raw files.")
@flags.optional("--dump_tensors", metavar="FILE", help="Write every operator's outputs.")
@click.option("--expect", metavar="PATH", help="Compare the outputs with these; exit 3 if they differ.")
@flags.tolerance_options
@click.option("--num_runs", "-r", type=flags.POSITIVE, default=1, metavar="N", help="Timed runs.")
@click.option(
    "--warmup_runs", "-w", type=flags.COUNT, default=0, metavar="N", help="Untimed runs before them."
)
@click.option(
    "--run_delay",
    "-t",
    "--t",
    type=flags.Bounded(click.INT, -1e12, 1e12),
    default=-1,
    metavar="MICROSECONDS",
    help="Pause between timed runs.",
)
@click.option("--timeout", type=flags.SECONDS, metavar="SECONDS", help="Give up after this long in all.")
@click.option("--verbose_level", "-v", type=int, default=0, metavar="N", help="1 prints each run's time.")
@_switch("--mem_poll", "-m", help="Measure memory, and print its tables.")
@_switch("--gpumem_poll", "-g", help="Report device memory; with -m, add it to RSS and HWM.")
@_switch("--write_report", "-p", help="Write <command>-<model>-<backend>.csv here.")
@flags.optional("--json", metavar="FILE", help="Write the placement and the times as JSON.")
@click.option("--plan", is_flag=True, help="Print where each operator runs, and why.")
@click.option("--strict", is_flag=True, help="Fail if the chosen backend lacks an operator.")
@click.option("--profile", is_flag=True, help="Print time by kernel and by operator type.")
@flags.optional("--html", metavar="FILE", help="Write the profile and any comparison as one page.")
@flags.optional(
    "--shape_prepare", type=_input_shapes, help="Input shapes, like '[0, [1, 224, 224, 3]]', or h5."
)
@flags.optional("--shape_run", type=_input_shapes, help="The same. With neither, --load gives the shapes.")
@flags.optional("--output_shape", type=flags.IndexedList(shapes=True), help="Reshape outputs in the dump.")
@flags.optional("--output_sizes", type=flags.IndexedList(shapes=False), help="Accepted; never needed.")
@flags.signature_option
@click.option("--carry", is_flag=True, help="Feed each output to the next run's input of the same name.")
@click.option(
    "--carry_to",
    type=(str, str),
    multiple=True,
    metavar="OUTPUT INPUT",
    help="Carry these instead. May repeat.",
)
@flags.force_float_option
@flags.board_options
@flags.plugin_option
@flags.optional(
    "--quantize",
    "-q",
    type=click.Choice(
        ["uint8", "int8", "int16", "int8_wo", "int16_wo", "dynamic_int8", "int4"], case_sensitive=False
    ),
    help="Quantise the model, save it, and run the result.",
)
@click.option(
    "--keep_float", multiple=True, metavar="OPS", help="Do not quantise these: types, indices or names."
)
@flags.optional(
    "--min_snr",
    type=flags.Bounded(click.FLOAT, float("-inf"), 300),
    metavar="DB",
    help="Quantise only as far as this signal-to-noise ratio allows.",
)
@flags.optional("--qpath", metavar="FILE", help="Where the quantised model goes.")
@click.option(
    "--minmax_runs", type=flags.COUNT, default=0, metavar="N", help="Calibration runs, without --load."
)
@flags.optional("--codegen", "-c", metavar="TARGET", help="Refused: it needs Samsung's NPU tools.")
@flags.optional("--cpath", metavar="FILE", hidden=True)
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and exit.",
)
def nnpackage_run(positional: str | None, named: tuple[str, ...], **values: Any) -> int:
    """Runs PACKAGE and prints how long it took.

    PACKAGE is an nnpackage, as a folder or a zip, or a .circle, .tflite, .litertlm or .task file. Inputs are
    random unless they are loaded.

    \b
      nnpackage_run model.nnpkg --load in.h5 --dump out.h5
      nnpackage_run model.tflite -w 3 -r 100 --profile
    """
    paths = {*named, positional} - {None, ""}
    if len(paths) != 1:
        problem = "more than one package was given" if paths else "no package was given"
        raise UsageError(problem, f"see {program_name()} --help")
    options = Options(path=paths.pop(), **values)
    if options.codegen:
        raise neurun.UnsupportedError(
            "--codegen needs Samsung's NPU tools", "leave it out: code for the CPU or GPU is always generated"
        )
    if flags.FROM_FILE in (options.shape_prepare, options.shape_run) and not options.load:
        raise UsageError("the shape 'h5' is taken from a file", "name one with --load")
    if options.labels and not options.load:
        raise UsageError("--labels needs samples", "name them with --load")
    if (options.keep_float or options.min_snr is not None) and not options.quantize:
        raise UsageError("--keep_float and --min_snr steer the quantiser", "choose a scheme with --quantize")
    local = {"-m": options.mem_poll, "-g": options.gpumem_poll, "--dump_tensors": options.dump_tensors}
    options.board = chosen_board(options.target, options.launcher, local)
    if options.timeout:
        stop_after(options.timeout)

    from nnpackage_run.run.runner import run

    return run(options)
