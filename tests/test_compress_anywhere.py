"""Format 2's bits: pinned by fixtures, and the same under other compilers, CPUs and settings."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("constriction")
pytest.importorskip("tqdm")

import elz_standalone
from elz_fixtures import CASES, Way, blob_of, digest_of_probabilities, run_of, stored_digest, text_of

import train_elt as elt
from eltkit.codec import compress, decompress, selfcheck

NEW_FORMAT = "a change to any probability needs a new format: see tests/fixtures/format2/README.md"
only_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these flags and tools are for x86-64")


@pytest.mark.parametrize("name", CASES)
def test_a_stored_file_decodes(name):
    assert decompress(run_of(name), blob_of(name)) == text_of(name), NEW_FORMAT


@pytest.mark.parametrize("name", CASES)
def test_no_bit_of_a_probability_has_changed(name):
    assert digest_of_probabilities(name) == stored_digest(name), NEW_FORMAT


@pytest.mark.parametrize("name", CASES)
def test_the_encoder_writes_the_stored_file(name):
    blob = compress(run_of(name), text_of(name))
    assert blob[20] == CASES[name].way
    assert blob == blob_of(name), NEW_FORMAT


def test_a_process_that_flushes_tiny_numbers_to_zero_gets_the_same_bits_and_keeps_its_setting():
    if not torch.set_flush_denormal(True):
        pytest.skip("this CPU cannot flush")
    try:
        assert selfcheck.kernels_digest() != selfcheck.expected()["kernels"], "the self-check would see it"
        assert compress(run_of("strides"), text_of("strides")) == blob_of("strides")
        assert torch.tensor(1e-30) * 1e-10 == 0
    finally:
        torch.set_flush_denormal(False)


def test_an_edited_mixer_writes_no_file_and_reads_one_only_if_it_computes_the_same(monkeypatch):
    run, blob, text = run_of("strides"), blob_of("strides"), text_of("strides")
    monkeypatch.setattr(selfcheck, "MIXER_SOURCE", f"// a comment\n{elt.MIXER_SOURCE}\n\n/* and another */")
    assert compress(run, text) == blob
    monkeypatch.setattr(selfcheck, "MIXER_SOURCE", f"{elt.MIXER_SOURCE}int unused;")
    with pytest.raises(elt.UserError, match="^the mixer in the installed train_elt.py was edited"):
        compress(run, text)
    assert decompress(run, blob) == text
    monkeypatch.setattr(selfcheck, "mixer_digest", lambda: "another")
    with pytest.raises(elt.UserError, match="^the mixer in the installed train_elt.py was edited"):
        decompress(run, blob)


def needs(*tools):
    for tool in tools:
        if not shutil.which(tool):
            pytest.skip(f"{tool} is not installed")


ARM_GCC = "aarch64-linux-gnu-gcc"
BUILDS = {  # the compiler, its flags after ours, and what runs the program
    "gcc with this CPU's vectors": ("gcc", "-march=native"),
    "gcc with no vectors": ("gcc", "-O1 -fno-tree-vectorize"),
    "gcc for AVX2": ("gcc", "-march=haswell -static", "qemu-x86_64", "-cpu", "max"),
    "clang with this CPU's vectors": ("clang", "-march=native"),
    "clang with no vectors": ("clang", "-fno-vectorize -fno-slp-vectorize"),
    "gcc for aarch64": (ARM_GCC, "-static", "qemu-aarch64"),
    "clang for aarch64": ("clang", "--target=aarch64-linux-gnu -static", "qemu-aarch64"),
}


@pytest.mark.slow
@only_x86
@pytest.mark.parametrize("build", BUILDS)
def test_a_decoder_in_c_alone_gets_the_same_bits(build, tmp_path):
    compiler, flags, *emulator = BUILDS[build]
    needs(compiler, *emulator[:1], *[ARM_GCC] * ("aarch64" in build))
    command = [*emulator, elz_standalone.build(compiler, flags, tmp_path)]
    for name in (name for name, case in CASES.items() if case.way == Way.RECORDED):
        assert elz_standalone.decode(command, run_of(name), blob_of(name)) == (text_of(name), stored_digest(name)), name


ROUND_TRIPS = """
from elz_fixtures import CASES, blob_of, codec, run_of, text_of
for name in CASES:
    assert codec.decompress(run_of(name), blob_of(name)) == text_of(name), name
    assert codec.compress(run_of(name), text_of(name)) == blob_of(name), name
"""


def round_trips(**variables):
    tests = Path(__file__).parent
    env = os.environ | variables | {"PYTHONPATH": os.pathsep.join(map(str, [tests.parent, tests]))}
    return subprocess.run([sys.executable, "-c", ROUND_TRIPS], env=env, capture_output=True, text=True)


@pytest.mark.slow
@only_x86
@pytest.mark.parametrize(
    "variables",
    [
        dict(CC="clang", ATEN_CPU_CAPABILITY="default", NPY_DISABLE_CPU_FEATURES="AVX512_SKX AVX512F X86_V4"),
        dict(CC="gcc -Ofast -ffast-math -ffp-contract=fast", ATEN_CPU_CAPABILITY="avx2", OMP_NUM_THREADS="3"),
    ],
    ids=lambda variables: variables["CC"],
)
def test_another_environment_reads_and_writes_the_same_files(variables):
    needs(variables["CC"].split()[0])
    ended = round_trips(**variables)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.slow
@only_x86
@pytest.mark.parametrize(
    ("last_flags", "cause"),
    [
        ("-ffp-contract=fast -O1 -fexpensive-optimizations", "does not give plain IEEE"),
        ("-mfpmath=387", "take the flags"),
    ],
)
def test_a_compiler_that_overrules_our_flags_is_refused(last_flags, cause, tmp_path):
    needs("gcc")
    (tmp_path / "cc").write_text(f'#!/bin/sh\nexec gcc "$@" {last_flags} -mfma\n')
    ended = round_trips(CC=f"sh {tmp_path / 'cc'}", XDG_CACHE_HOME=str(tmp_path))
    assert cause in ended.stderr.splitlines()[-1] + ended.stderr[-600:]
