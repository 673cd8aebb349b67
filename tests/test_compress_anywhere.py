"""Format 2's bits: pinned by fixtures, and the same under other compilers, CPUs and settings."""

import dataclasses
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("tqdm")

import edits
import elz_standalone
from elz_fixtures import CASES, Way, blob_of, digest_of_probabilities, run_of, stored_digest, text_of

import train_elt as elt
from eltkit import elz
from eltkit.codec import compress, decompress, selfcheck

NEW_FORMAT = "a change to any probability needs a new format: see tests/fixtures/format2/README.md"


@pytest.mark.parametrize("name", CASES)
def test_a_stored_file_decodes(name):
    assert decompress(run_of(name), blob_of(name)) == text_of(name), NEW_FORMAT


@pytest.mark.parametrize("name", CASES)
def test_no_bit_of_a_probability_has_changed(name):
    assert digest_of_probabilities(name) == stored_digest(name), NEW_FORMAT


@pytest.mark.parametrize("name", CASES)
def test_the_encoder_writes_the_stored_file(name):
    blob = compress(run_of(name), text_of(name))
    assert elz.split_body(elz.unseal(blob)[1])[0].path == CASES[name].way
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


def test_the_callers_default_type_and_autocast_change_no_bit():
    run = run_of("strides")
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert compress(run, text_of("strides")) == blob_of("strides")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_edited_mixer_writes_no_file_and_reads_one_only_if_it_computes_the_same(monkeypatch):
    run, blob, text = run_of("strides"), blob_of("strides"), text_of("strides")
    monkeypatch.setattr(elt, "MIXER_SOURCE", f"// a comment\n{elt.MIXER_SOURCE}\n\n/* and another */")
    assert compress(run, text) == blob
    monkeypatch.setattr(elt, "MIXER_SOURCE", f"{elt.MIXER_SOURCE}int unused;")
    with pytest.raises(elt.UserError, match="^the mixer in the installed train_elt.py was edited"):
        compress(run, text)
    assert decompress(run, blob) == text
    monkeypatch.setattr(selfcheck, "mixer_digest", lambda script: "another")
    with pytest.raises(elt.UserError, match="^the mixer in the installed train_elt.py was edited"):
        decompress(run, blob)


def test_the_runs_own_script_serves_where_the_installed_mixer_was_edited(tmp_path, monkeypatch):
    run, blob, text = run_of("strides"), blob_of("strides"), text_of("strides")
    model = edits.edited_script(tmp_path, {}).Model(run.cfg).requires_grad_(False).eval()
    model.load_state_dict(run.model.state_dict())
    own = dataclasses.replace(run, model=model)
    monkeypatch.setattr(elt, "FIRST_GATE", "")
    with pytest.raises(elt.UserError, match="was edited.*add --run-script"):
        decompress(run, blob)
    assert decompress(own, blob) == text
    assert compress(own, text) == blob


def test_an_edit_of_the_installed_model_writes_no_file_unless_the_run_keeps_it(tmp_path, monkeypatch):
    run, text = run_of("strides"), text_of("strides")[:20]
    monkeypatch.setattr(elt, "norm", lambda x, norm=elt.norm: norm(x) / 3 * 3)  # which no fingerprint sees
    monkeypatch.setattr(selfcheck, "model_digest", selfcheck.model_digest.__wrapped__)
    with pytest.raises(elt.UserError, match="^the model in the installed train_elt.py was edited.*--run-script"):
        compress(run, text)
    (tmp_path / "run_script.py").write_bytes(elt.SCRIPT)
    keeping = dataclasses.replace(run, folder=tmp_path)
    assert decompress(keeping, compress(keeping, text)) == text


def needs(*tools):
    """These tests are for x86-64. CI sets NO_SKIPPED_BUILDS, since a skip there would go unseen."""
    lacking = [tool for tool in tools if not shutil.which(tool)]
    if platform.machine() != "x86_64":
        lacking.append("an x86-64 machine")
    if lacking:
        stop = pytest.fail if os.environ.get("NO_SKIPPED_BUILDS") else pytest.skip
        stop(f"this needs {lacking[0]}")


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
