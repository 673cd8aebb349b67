"""Several ranks: under the real torchrun, and forked where a test has to reach into one of them."""

import functools
import os
import shutil
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest
from harness import (
    EVERY_STEP,
    Clock,
    flat,
    metrics,
    read_json,
    run_forked,
    run_small,
    signal_in_step,
    small_env,
)
from support import write_shard
from torch.testing import assert_close

import train_elt as elt
from eltkit.bench.forks import PATIENCE_SECONDS, forked, loopback_store, statuses
from eltkit.bench.survive import fingerprint
from eltkit.runs import SCRIPT, clean_environment

# Passes of two rows, so that ranks accumulate and pad; and every scorer, over several rounds.
KNOBS = dict(MICRO_BATCH_TOKENS=32, PPM_ENABLED=1, CACHE_ENABLED=1, TTT_ENABLED=1, TTT_CHUNK_TOKENS=200, SAVE_NLL=1)
KNOBS |= dict(NGRAM_HEADS="1,2", MLP_ONLY_LAYERS=0, HEAD_GAIN=1, TOKEN_SHIFT=1, DOC_ATTENTION=1)  # as in `cpu`


@pytest.fixture(scope="module")
def alone(tmp_path_factory, data):
    folder = tmp_path_factory.mktemp("alone")
    run_small(folder, data, **KNOBS)
    return folder


def torchrun(nodes):
    """Start torchrun for each (folder, flags, variables), on a lone copy of the script, and expect success."""
    processes = []
    try:
        for folder, flags, knobs in nodes:
            folder.mkdir(exist_ok=True)
            shutil.copy(SCRIPT, folder)
            command = [sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *flags, SCRIPT.name]
            with (folder / "output").open("w") as output:
                env = clean_environment(knobs)
                processes.append(subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output))
        ends = [process.wait(PATIENCE_SECONDS) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert not any(ends), [(folder / "output").read_text() for folder, _, _ in nodes]


def assert_same_training(folder, alone, ranks):
    ours, theirs = (read_json(run / "result.json") for run in (folder, alone))
    assert ours["hardware"]["ranks"] == ranks
    assert all(ours[key] == theirs[key] for key in ("steps", "train_tokens", "val_tokens", "val_bytes", "hashes"))
    assert ours["pre_quant_bpb"] == pytest.approx(theirs["pre_quant_bpb"], abs=1e-4)
    assert ours["val_bpb"] == pytest.approx(theirs["val_bpb"], abs=0.02)  # each rank count calibrates on other rows
    assert ours["model_sha256"] == elt.sha256((folder / "model.elt").read_bytes())
    for row, expected in zip(metrics(folder, "step"), metrics(alone, "step"), strict=True):
        assert row["terms"] == pytest.approx(expected["terms"], abs=1e-4)
        assert row["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    weights = (flat(elt.read_checkpoint(run)["optimizer"]["average"].values()) for run in (folder, alone))
    assert_close(*weights, atol=5e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 3])  # two ranks follow, as two nodes
def test_any_number_of_ranks_makes_the_same_update(ranks, tmp_path, data, alone):
    torchrun([(tmp_path, ["--standalone", f"--nproc_per_node={ranks}"], small_env("run", data, **KNOBS))])
    assert_same_training(tmp_path / "run", alone, ranks)
    assert (tmp_path / "output").read_text().count("final val_loss") == 1


def test_two_nodes_need_no_shared_disk(tmp_path, data, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"]
    copies = [shutil.copytree(data, tmp_path / f"node{n}/data{n}") for n in (0, 1)]
    torchrun(
        [(c.parent, [*flags, f"--node-rank={n}"], small_env("run", c.name, **KNOBS)) for n, c in enumerate(copies)]
    )
    assert_same_training(tmp_path / "node0/run", alone, 2)
    assert not (tmp_path / "node1/run").exists()


@pytest.mark.parametrize("ranks, targets", [(2, 300), (3, 300), (3, 10)])
def test_scores_do_not_depend_on_the_ranks_even_with_more_ranks_than_windows(ranks, targets, tmp_path, data, alone):
    knobs = KNOBS | dict(ARTIFACT=alone / "model.elt", VAL_MAX_TOKENS=targets, TTT_ENABLED=int(ranks == 3))
    one = run_small(tmp_path / "one", data, **knobs, SLIDING_BATCH_SEQS=1)
    ends, printed = run_forked(tmp_path / "many", data, ranks, **knobs, SLIDING_BATCH_SEQS=1)
    assert ends == [0] * ranks, printed
    many = read_json(tmp_path / "many/result.json")
    for key in "val_tokens", "val_bytes", "val_bpb", "nn_bpb", "bpb_by_loops":
        assert many[key] == pytest.approx(one[key], abs=1e-5)
    assert np.load(tmp_path / "many/nll.npy") == pytest.approx(np.load(tmp_path / "one/nll.npy"), abs=1e-4)


def make_rank_one_slow():
    Clock(pass_seconds=1 if os.environ["RANK"] == "1" else 0.01)


def test_with_one_slow_rank_both_take_the_same_steps(tmp_path, data):
    knobs = dict(ITERATIONS=1000, MAX_WALLCLOCK_SECONDS=8, ENABLE_LOOPING_AT=0.5)
    ends, printed = run_forked(tmp_path / "run", data, 2, make_rank_one_slow, **knobs)
    assert ends == [0, 0], printed
    assert [row["loops"] for row in metrics(tmp_path / "run", "step")] == [1, 1, 3, 3, 3, 3, 3]
    assert read_json(tmp_path / "run/result.json")["train_seconds"] <= 8


def test_sigterm_on_one_of_three_ranks_stops_all_and_resumes_exactly(tmp_path, data):
    """Three, because only then does a sum depend on the order of its terms."""
    whole, halves = tmp_path / "whole", tmp_path / "halves"
    assert run_forked(whole, data, 3)[0] == [0] * 3
    assert run_forked(halves, data, 3, functools.partial(signal_in_step, signal.SIGTERM, 3, rank=2))[0] == [143] * 3
    ends, printed = run_forked(halves, data, 3, RESUME=1)
    assert ends == [0] * 3 and "resuming after step 3" in printed
    assert fingerprint(halves) == fingerprint(whole)


@pytest.mark.parametrize("per_node, restarts", [(2, (1, 1)), (1, (0, 1))], ids=["one node", "two nodes"])
def test_ranks_meet_again_after_one_died(per_node, restarts, tmp_path, data, alone):
    """As under --max-restarts: torchrun keeps its store, and counts a restart only on a node whose own rank failed."""
    store, dies = loopback_store(), functools.partial(signal_in_step, signal.SIGKILL, 4, rank=1)
    common = KNOBS | EVERY_STEP | dict(LOCAL_WORLD_SIZE=per_node, TORCHELASTIC_MAX_RESTARTS=1)
    for counts, setup, expected in ((0, 0), dies, [1, -signal.SIGKILL]), (restarts, None, [0, 0]):
        nodes = [small_env(tmp_path / f"node{n}", data, **common, TORCHELASTIC_RESTART_COUNT=counts[n]) for n in (0, 1)]
        with forked(nodes, tmp_path / "output", setup, store) as ranks:
            assert statuses(ranks) == expected
    assert_same_training(tmp_path / "node0", alone, 2)
    assert "resuming after step 3" in (tmp_path / "output").read_text() and not (tmp_path / "node1").exists()


@pytest.mark.parametrize(
    "tokens, cause", [([1, 5, 6], "differs between nodes"), ([1, 9999], "copy/demo_val_000000.bin")]
)
def test_bad_data_on_another_node_stops_all_with_one_message(tokens, cause, tmp_path, data):
    copy = shutil.copytree(data, tmp_path / "copy")
    write_shard(copy / "demo_val_000000.bin", tokens)
    with forked([small_env(tmp_path / "run", folder) for folder in (data, copy)], tmp_path / "output") as ranks:
        assert statuses(ranks) == [1, 1]
    printed = (tmp_path / "output").read_text()
    assert printed.count(cause) == 1 and "Traceback" not in printed
