"""Generates the static executable's `main`: a small `nnpackage_run` for one model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from neurun.backend.cpu.host import required_features
from neurun.backend.cpu.llvm.values import Index, Pointer, Value
from neurun.backend.cpu.runtime.structs import INDEX
from neurun.export import console, doubles
from neurun.export.console import FAILURE, STDERR, STDOUT, USAGE, fail, say
from neurun.export.interface import Interface
from neurun.export.linux import define_libc, system_call
from neurun.export.module import DATA, POINTER
from neurun.export.plans import Bytes, byte_size
from neurun.export.program import TargetProgram
from neurun.ir.tensor import BOOL, F64, I32
from neurun.records import Range, TensorInfo

RULE = "=" * 35
SAMPLE_ELEMENTS = 509  # A prime, so that no two rows or channels are alike.


class Flag(NamedTuple):
    names: tuple[str, ...]
    value: str  # "N" for a count, which is `least` by default; empty for a switch; otherwise it takes text.
    help: str
    least: int = 0


FLAGS = {
    "runs": Flag(("-r", "--num_runs"), "N", "Timed runs.", least=1),
    "warmups": Flag(("-w", "--warmup_runs"), "N", "Untimed runs before them."),
    "load": Flag(
        ("--load:raw",), "PREFIX", "Read inputs from PREFIX.0, PREFIX.1..., rather than make them up."
    ),
    "dump": Flag(("--dump:raw",), "PREFIX", "Write outputs to PREFIX.0, PREFIX.1..."),
    "help": Flag(("-h", "--help"), "", "Show this message and exit."),
}


def command_interface(program: TargetProgram, name: str) -> Interface:
    interface = Interface(program, has_libc=False)
    define_libc(interface.module)
    console.define_console(interface.module)
    Main(interface, name).emit()
    return interface


def _sample(info: TensorInfo, bounds: Range | None) -> np.ndarray:
    """Random elements that are valid when they are repeated to fill an input."""
    rng, size = np.random.default_rng(1), int(np.prod(info.shape))
    if bounds is None:
        count = min(size, SAMPLE_ELEMENTS)
        values = rng.uniform(-1, 1, count) if info.dtype.kind == "f" else rng.integers(0, 256, count)
        return (values > 127 if info.dtype == BOOL else values).astype(info.dtype)
    shape = info.shape if any(map(np.ndim, bounds)) else min(size, SAMPLE_ELEMENTS)
    low, high = bounds
    steps = np.floor(rng.random(shape) * np.minimum(np.subtract(high, low, dtype=float) + 1, 2**30))
    return np.asarray(np.minimum(low + steps, high)).astype(info.dtype)


class Main:
    def __init__(self, interface: Interface, name: str) -> None:
        self.interface, self.name, self.entry = interface, name, interface.program.entries[0]
        self.f = f = interface.module.define("main", None, POINTER)
        stack = f.parameters[0].of(f.index)
        self.count, self.arguments = stack.load(), stack.at(1)
        self.environment = self.arguments.at(self.count + 1)
        self.options = {key: f.variable(flag.least) for key, flag in FLAGS.items()}  # Null for no text.

    def emit(self) -> None:
        f, began = self.f, console.now(self.f)
        threads = self._read_environment()
        self._parse_arguments()
        phases = self._create(threads, began)
        self.inputs, self.input_pointers = self._allocate(self.entry.inputs)
        self.outputs, self.output_pointers = self._allocate(self.entry.outputs)
        self._fill_inputs()
        for _ in f.when(self.options["warmups"].load() > 0):
            for _ in self._runs(self.options["warmups"].load()):
                pass
            f.run("reset", self.model)
        figures = self._timed_runs()
        self._dump()
        self._print_table(phases | {"EXECUTE": figures["MEAN"]}, figures)
        system_call(f, "exit_group", 0)

    def _create(self, threads: Value, began: Pointer) -> dict[str, Value]:
        """Gives the milliseconds of the phases so far."""
        f = self.f
        needed = ", ".join(sorted(required_features(self.interface.program.target)))
        lacking = f"this processor lacks features that the model was exported for ({needed})"
        fail(
            f, f.run("supported", gives=I32).equals(0), FAILURE, f"{lacking}; export it for another --target"
        )
        phases = {"MODEL_LOAD": console.milliseconds_since(f, began)}

        began = console.now(f)
        self.model = f.run("create", threads.cast(I32), gives=POINTER)
        fail(f, self.model.is_null(), FAILURE, "there is not enough memory for the model")
        phases["PREPARE"] = console.milliseconds_since(f, began)
        return phases

    def _read_environment(self) -> Value:
        """Gives the threads that are asked for, or 0."""
        f, most = self.f, self.interface.program.threads
        cursor, setting = f.variable(self.environment), f.variable(f.text(""))
        for end in f.forever():
            place = cursor.load_pointer().of(f.index)
            cursor.store_pointer(place.at(1))
            f.leave(end, place.load_pointer().is_null())
            rest = console.after_prefix(f, place.load_pointer(), "NUM_THREADS=")
            setting.store_pointer(setting.load_pointer().where(rest.is_null(), rest))
        f.symbol(DATA).store_pointer(cursor.load_pointer())
        text = setting.load_pointer()
        is_negative = text.load().equals(ord("-"))  # Upstream's default is -1.
        count = f.run("parse_count", text.at(is_negative.cast(f.index)), gives=INDEX)
        fail(
            f,
            (count < 0) & text.load().differs(0),
            FAILURE,
            "NUM_THREADS is '",
            text,
            "'; give a whole number",
        )
        return is_negative.choose(0, count.maximum(0)).minimum(most)

    def _parse_arguments(self) -> None:
        f = self.f
        position, value = f.variable(1), f.variable(0)

        def take() -> Pointer:
            taken = self.arguments.at(position.load()).load_pointer()
            position.store(position.load() + 1)
            return taken

        for end in f.forever():
            f.leave(end, position.load() >= self.count)
            word = take()
            for done in f.once():
                for key, flag in FLAGS.items():
                    for name in flag.names:
                        value.store_pointer(console.after_prefix(f, word, name + "=" * name.startswith("--")))
                        is_alone = console.same_text(f, word, name)
                        for _ in f.when(is_alone | (value.load().differs(0) & bool(flag.value))):
                            for _ in f.when(is_alone if flag.value else False):
                                fail(f, position.load() >= self.count, USAGE, f"{name} needs a value")
                                value.store_pointer(take())
                            self._set_option(key, name, value.load_pointer())
                            f.leave(done, f.constant(True, BOOL))
                fail(f, True, USAGE, "there is no option '", word, "'; see --help")
        for _ in f.when(self.options["help"].load().differs(0)):
            say(f, STDOUT, self._usage())
            system_call(f, "exit_group", 0)
        load, dump = (self.options[key].load_pointer() for key in ("load", "dump"))
        for _ in f.when(load.differs(f.null) & dump.differs(f.null)):
            fail(
                f,
                console.same_text(f, load, dump),
                USAGE,
                "the dump would overwrite the inputs; choose another prefix",
            )

    def _set_option(self, key: str, name: str, text: Pointer) -> None:
        f, flag, option = self.f, FLAGS[key], self.options[key]
        if not flag.value:
            option.store(f.constant(1))
        elif flag.value == "N":
            option.store(count := f.run("parse_count", text, gives=INDEX))
            remedy = f"'; give a whole number from {flag.least} to {console.LARGEST_COUNT}"
            fail(f, count < flag.least, USAGE, f"{name} is '", text, remedy)
        else:
            option.store_pointer(f.null.where(text.load().equals(0), text))

    def _usage(self) -> str:
        lines = [f"Usage: {self.name}_run [OPTIONS]", ""]
        lines += [f"  {', '.join(flag.names) + ' ' + flag.value:<22}{flag.help}" for flag in FLAGS.values()]
        return "\n".join([*lines, "", f"NUM_THREADS chooses up to {self.interface.program.threads} threads."])

    def _allocate(self, infos: list[TensorInfo], spare_pointers: int = 0) -> tuple[list[Bytes], Pointer]:
        """The tensors, and an array of pointers to them."""
        f = self.f
        tensors = [
            Bytes(console.allocate(f, size), size) for size in (byte_size(i.shape, i.dtype) for i in infos)
        ]
        pointers = f.local(f.index, len(infos) + spare_pointers)
        for position, tensor in enumerate(tensors):
            pointers.at(position).store_pointer(tensor.pointer)
        return tensors, pointers

    def _fill_inputs(self) -> None:
        f, prefix = self.f, self.options["load"].load_pointer()
        for position, (info, (data, size)) in enumerate(zip(self.entry.inputs, self.inputs, strict=True)):
            for is_made_up in f.branches(prefix.is_null(), []):
                if not is_made_up:
                    path = console.concatenate(f, prefix, f".{position}")
                    found = f.run("load_file", path, data, size, gives=INDEX)
                    fail(
                        f,
                        found.differs(size),
                        FAILURE,
                        *(
                            f"Input {position} size does not match: {size} expected, but ",
                            found,
                            " provided; ",
                        ),
                        *(path, f" must hold {info.dtype}{list(info.shape)}"),
                    )
                    for place in map(data.at, f.each(size if info.dtype == BOOL else 0)):
                        place.store(place.load().differs(0))
                elif size:
                    sample = _sample(info, self.entry.compiled.input_ranges[position])
                    for start in f.loop(size, step=sample.nbytes):
                        f.copy(
                            data.at(start), f.table(sample), f.alike(size - start)[0].minimum(sample.nbytes)
                        )

    def _timed_run(self) -> tuple[Value, Value]:
        """Its status and its milliseconds."""
        began = console.now(self.f)
        status = self.f.run("run_first", self.model, self.input_pointers, self.output_pointers, gives=I32)
        return status, console.milliseconds_since(self.f, began)

    def _runs(self, count: Index) -> Iterator[Value]:
        """A loop of runs, with the milliseconds of each."""
        f = self.f
        for _ in f.loop(count):
            status, elapsed = self._timed_run()
            fault = ": an index or a divisor is out of range; check the inputs"
            fail(f, status.differs(0), FAILURE, "operator ", (status ^ -1).cast(f.index), fault)
            yield elapsed

    def _timed_runs(self) -> dict[str, Value]:
        f, count = self.f, self.options["runs"].load()
        total, most, least, logarithms = (f.variable(f.constant(each, F64)) for each in (0, 0, np.inf, 0))
        for elapsed in self._runs(count):
            total.store(total.load() + elapsed)
            most.store(most.load().maximum(elapsed))
            least.store(least.load().minimum(elapsed))
            logarithms.store(logarithms.load() + doubles.log(elapsed.maximum(1e-6)))
        mean, geomean = total.load() / count.cast(F64), doubles.exp(logarithms.load() / count.cast(F64))
        return {"MEAN": mean, "MAX": most.load(), "MIN": least.load(), "GEOMEAN": geomean}

    def _dump(self) -> None:
        f, prefix = self.f, self.options["dump"].load_pointer()
        for _ in f.when(prefix.differs(f.null)):
            for position, output in enumerate(self.outputs):
                f.run("save_file", path := console.concatenate(f, prefix, f".{position}"), *output)
                say(f, STDERR, path, " is generated.")

    def _print_table(self, phases: dict[str, Value], figures: dict[str, Value]) -> None:
        say(self.f, STDOUT, RULE)
        for name, milliseconds in phases.items():
            say(self.f, STDOUT, f"{name:<12} takes ", milliseconds, " ms")
        for name, milliseconds in figures.items():
            say(self.f, STDOUT, f"- {name:<9}:  ", milliseconds, " ms")
        say(self.f, STDOUT, RULE)
