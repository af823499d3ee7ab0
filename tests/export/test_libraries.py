"""The header and both libraries, as C and C++ programs use them."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from neurun import Session, system
from neurun.export import ExportedModel
from neurun.ir.tensor import F32, I8
from tests.support.commands import SAMPLE, SAMPLES, negation, op, require_tool, run
from tests.support.exports import Library, emulator, write_files
from tests.support.models import Builder, assert_same

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-O1", "-Wl,--fatal-warnings", "-pthread"]
LANGUAGES = {"c": ["gcc", "-std=c11"], "c++": ["g++", "-std=c++11"]}
CROSS = {"cortex-a76": "aarch64-linux-gnu", "cortex-a7": "arm-linux-gnueabihf"}
IMAGE = (np.arange(3072, dtype=F32) % 17 / 8 - 1).reshape(1, 32, 32, 3)


@functools.cache
def sample_files(target):
    return ExportedModel(SAMPLE, target=target, threads=2).files()


def build(compiler, source, folder, *libraries):
    require_tool(compiler[0])
    run(*compiler, *STRICT, source, "-I", folder, *libraries, "-o", folder / "program")
    return folder / "program"


def build_sample(compiler, target, kind, folder):
    write_files(sample_files(target), folder)
    linking = {
        "shared": ["-L", folder, "-leight_ops", f"-Wl,-rpath,{folder}"],
        "archive": [folder / "libeight_ops.a"],
        "static": [folder / "libeight_ops.a", "-static"],
    }
    return build(compiler, SAMPLES / "c/run_eight_ops.c", folder, *linking[kind])


def assert_prints_the_summary(*words, tolerance=0.0):
    name, *values = run(*words).stdout.split()
    assert name == "summary"
    assert_same([np.array([values], F32)], Session(SAMPLE).run([IMAGE])[1:], tolerance)


@pytest.mark.parametrize("kind", ["shared", "archive", "static"])
@pytest.mark.parametrize("language", LANGUAGES)
def test_the_sample(language, kind, tmp_path):
    assert_prints_the_summary(build_sample(LANGUAGES[language], "host", kind, tmp_path))


@pytest.mark.parametrize("kind", ["shared", "archive"])
@pytest.mark.parametrize("target", CROSS)
def test_the_sample_cross_built(target, kind, tmp_path):
    program = build_sample([f"{CROSS[target]}-gcc", "-std=c11"], target, kind, tmp_path)
    assert_prints_the_summary(*emulator(target), "-L", f"/usr/{CROSS[target]}", program, tolerance=1e-4)


@pytest.mark.parametrize("kind", ["shared", "archive"])
def test_the_sample_is_clean_under_valgrind(kind, tmp_path):
    require_tool("valgrind")
    target = "x86-64-v3" if system.architecture() == "x86_64" else "cortex-a53"  # It has no AVX-512.
    checks = ["--error-exitcode=9", "--leak-check=full", "--errors-for-leak-kinds=all"]
    program = build_sample(LANGUAGES["c"], target, kind, tmp_path)
    assert_prints_the_summary("valgrind", *checks, program, tolerance=1e-4)


def test_a_program_learns_that_the_processor_is_unfit(tmp_path):
    program = build_sample(["aarch64-linux-gnu-gcc"], "cortex-a76", "static", tmp_path)
    assert "cannot run the model" in run(*emulator("cortex-a76", "cortex-a53"), program, status=1).stderr


TWO_MODELS = r"""
#include <stdio.h>
#include "first.h"
#include "second.h"
#include "first.h"

int main(void) {
    float x[2] = {1, -2}, y[2];
    int8_t codes[2];
    const void *inputs[] = {x}, *middle[] = {y};
    void *negated[] = {y}, *outputs[] = {codes};
    void *first = first_create(0), *second = second_create(1);
    int status = first_run(first, inputs, negated) | second_run(second, middle, outputs);
    const nnpkg_tensor *info = &second_signatures[0].outputs[0];
    printf("%d %d ", codes[0], codes[1]);
    printf("%g %d %d\n", info->scales[0], (int)info->zero_points[0], info->type == NNPKG_INT8);
    for (const char *letter = first_inputs[0].name; *letter; letter++) printf("%02x", (unsigned char)*letter);
    first_destroy(first);
    second_destroy(second);
    first_destroy(NULL);
    return status || first_run(NULL, inputs, negated) != FIRST_BAD_ARGUMENT;
}
"""


@pytest.mark.parametrize(("language", "suffix"), [("c", "a"), ("c++", "so")])
def test_two_models_in_one_program_and_names_stay_text(language, suffix, tmp_path):
    name, b = '*/ "}; ??/\n#error $name \\ \x017 %s é', Builder()
    quantizer = b.model(b.add(op("QUANTIZE"), b.input((2,)), output=b.input((2,), I8, 0.25, 3)))
    b.inputs.pop()
    for key, model in {"first": negation((2,), name=name), "second": quantizer}.items():
        write_files(ExportedModel(model, name=key).files(), tmp_path)
    (source := tmp_path / "two.c").write_text(TWO_MODELS)
    program = build(LANGUAGES[language], source, tmp_path, *tmp_path.glob(f"lib*.{suffix}"))
    assert run(program, LD_LIBRARY_PATH=tmp_path).stdout.split("\n") == [
        "-1 11 0.25 3 1",
        name.encode().hex(),
    ]


def test_contexts_run_at_once_and_their_threads_end_with_them(tmp_path):
    b, rng = Builder(), np.random.default_rng(0)
    model = b.model(
        b.add(op("FULLY_CONNECTED"), b.input((200, 256)), rng.standard_normal((256, 256), F32), None)
    )
    library, data = (
        Library(ExportedModel(model, threads=2), tmp_path),
        rng.standard_normal((4, 200, 256), F32),
    )
    expected = [Session(model, threads=1).run([each]) for each in data]

    def work(number):
        for _ in range(20):
            assert_same(library.run(contexts[number], [data[number]]), expected[number])

    contexts = [library.call("create", 2) for _ in data]
    with ThreadPoolExecutor(len(data)) as pool:
        list(pool.map(work, range(len(data))))
    before = set(os.listdir("/proc/self/task"))
    contexts.append(library.call("create", 2))
    library.run(contexts[-1], [data[0]])
    (worker,) = set(os.listdir("/proc/self/task")) - before
    for context in contexts:
        library.call("destroy", context)
    for _ in range(10**5):  # The system lists a thread for a moment after it is joined.
        if not os.path.exists(f"/proc/self/task/{worker}"):
            return
        os.sched_yield()
    pytest.fail("a worker outlived its context")


def test_the_callers_memory_must_fit_and_nothing_past_it_is_touched(tmp_path):
    library = Library(ExportedModel(SAMPLE, threads=2), tmp_path)
    size = int((tmp_path / "eight_ops.h").read_text().split("MEMORY_BYTES ")[1].split()[0])
    block = np.full(size + 8192, 0xA5, np.uint8)
    start = 64 + -block.ctypes.data % 64
    address = block.ctypes.data + start
    assert [
        library.call("create_in", *each) for each in [(address, size - 1), (address + 32, size), (0, size)]
    ] == [None] * 3
    threads, context = os.listdir("/proc/self/task"), library.call("create_in", address, size)
    outputs = library.run(context, [IMAGE])
    assert set(os.listdir("/proc/self/task")) <= set(threads)
    assert_same(outputs, Session(SAMPLE).run([IMAGE]))
    assert {*block[:start], *block[start + size :]} == {0xA5}
