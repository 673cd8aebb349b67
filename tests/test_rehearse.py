"""The rehearsal's counting and arithmetic. The null GPU itself needs a CUDA build of torch: `make gpu-rehearse`."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import random_model, tiny_config
from torch.utils.flop_counter import FlopCounterMode

import train_elt as elt
from eltkit.bench.rehearse import projection, stand_ins, work
from eltkit.bench.rehearse.meter import Cost
from eltkit.bench.rehearse.steps import Step, step_failures, step_figures
from eltkit.cli import dispatch


def count(function):
    """On a CPU, as if every operator launched one kernel."""
    counter = work.WorkCounter(itertools.count().__next__, keys_seen=lambda: 0)
    with counter.counting():
        function()
    return counter


@pytest.mark.parametrize("bos_id, window", [(1, 64), (1, 5), (None, 20)])
def test_mean_keys_are_those_that_the_scripts_mask_shows(bos_id, window):
    rows = torch.from_numpy(np.random.default_rng(0).integers(12, size=(3, 40)))
    documents = (rows == 1).cumsum(1) * (bos_id is not None)
    visible = elt.band_bias(documents, window) == 0
    in_row = visible.sum(-1).flatten(1)[:, :40]
    assert work.mean_keys(rows.flatten().numpy(), bos_id, 40, window) == pytest.approx(in_row.double().mean())


def test_products_have_the_flops_that_torch_counts():
    model = random_model().requires_grad_()

    def step():
        model.logits(model(torch.ones(2, 16, dtype=torch.int64))).sum().backward()

    with FlopCounterMode(display=False) as reference:
        step()
    assert count(step).total("products").flops == reference.get_total_flops() > 0


def test_causal_attention_counts_the_keys_up_to_each_query():
    q = torch.randn(2, 3, 9, 8, requires_grad=True)
    counter = count(lambda: F.scaled_dot_product_attention(q, q, q, is_causal=True).sum().backward())
    pairs = 2 * 3 * sum(range(1, 10))
    assert counter.total("attention").flops == (2 + 5) * 2 * 8 * pairs


X = torch.ones(10, 20)
Y = torch.ones(10, 20)
BROADCAST = torch.ones(20).expand(10, 20)
INDEX = torch.zeros(10, 1, dtype=torch.int64)


@pytest.mark.parametrize(
    "function, floats",
    [
        (lambda: X + Y, 600),
        (lambda: X * X, 400),
        (lambda: X + BROADCAST, 420),
        (lambda: X.mul_(Y), 600),
        (lambda: X.copy_(Y), 400),
        (lambda: torch._foreach_mul_([X, Y], 1.0), 800),
        (lambda: X.gather(1, INDEX), 10 + 10 + 20),
        (lambda: torch.zeros_like(X), 200),
    ],
)
def test_an_operator_reads_each_input_once_and_writes_each_output(function, floats):
    assert count(function).total().bytes == 4 * floats


def test_a_kernel_takes_the_longest_of_its_bytes_its_flops_and_a_launch():
    counter = count(lambda: None)
    half = torch.ones(1, dtype=torch.bfloat16)
    counter.add("memory", "a", 1, work.BYTES_PER_SECOND, 1e9, half)
    counter.add("arithmetic", "b", 1, 1e9, 2 * work.FLOPS_PER_SECOND["half"], half)
    counter.add("launch", "c", 3, 8, 8, half)
    seconds = [counter.total(kind).seconds for kind in ("memory", "arithmetic", "launch")]
    assert seconds == pytest.approx([1 / work.SHARE_OF_PEAK, 2 / work.SHARE_OF_PEAK, 3 * work.LAUNCH_SECONDS])
    assert [kernel["name"] for kernel in counter.figures(listed=2)["heaviest_kernels"]] == ["a", "b"]


def step(number, counter=None, seconds=0.01, syncs=0, graphs=0):
    return Step(number, "flat", Cost(seconds, launches=7, syncs=syncs, collectives=2, graphs=graphs), counter)


def test_only_plain_steps_are_timed_and_must_not_wait():
    counter = count(lambda: X + Y)
    steps = [step(1, seconds=5, syncs=3), step(2, counter, seconds=9), step(3)]
    figures = step_figures(steps, logged={1})["flat"]
    assert (figures["host_ms"], figures["syncs"], figures["launches"]) == (10, 0, 7)
    validating = step(4, count(lambda: X + Y + X), syncs=1)
    assert step_figures([*steps, validating], logged={1, 4})["flat"] == figures
    assert step_failures(steps, logged={1}) == []
    [waiting] = step_failures([*steps, step(4, syncs=1)], logged={1})
    assert "waited for the GPU, first in step 4" in waiting
    assert step_failures([*steps, step(4, syncs=1)], logged={1}, waits=True) == []
    [compiling] = step_failures([*steps, step(4, graphs=1)], logged={1, 4})
    assert "compiled on the clock, first in step 4" in compiling


@pytest.mark.parametrize("mixer_scoring, total", [(20, 3 + 62 + (7 + 20) / 12.5), (100, 3 + 100 + (7 + 62) / 12.5)])
def test_the_network_divides_among_ranks_and_the_mixer_works_beside_it(mixer_scoring, total):
    """The network takes 12.5 rounds: 13 times 4 s of the host, and 10 s of traffic."""
    traffic = 0.1 * projection.TRAFFIC_BYTES_PER_SECOND
    part = projection.Part(projection.Targets(10, 1000), host_seconds=4, gpu_seconds=1, traffic_bytes=traffic)
    mixer = projection.MixerSeconds(proposing=7, scoring=mixer_scoring)
    projected = projection.project({"compiling": 3}, {"headline": part}, "headline", mixer)
    assert projected["total_seconds"] == pytest.approx(total)


def test_the_mixers_time_is_scaled_to_the_challenges_targets(data, monkeypatch):
    cfg = tiny_config(data_path=str(data), vocab_size=0)
    corpus = elt.load_corpus(cfg)
    monkeypatch.setattr(projection, "MIXER_CHUNK_TOKENS", 100)
    monkeypatch.setattr(projection.time, "thread_time", itertools.count().__next__)  # each call takes a second
    seconds = projection.time_mixer(cfg, corpus.tokenizer, corpus.train.read(0, 850))
    assert seconds == pytest.approx([projection.CHALLENGE_TARGETS / 100] * 2)


def test_rank_0_stands_for_all_and_counts_what_the_others_would_send():
    world = stand_ins.NullWorld(size=8)
    assert world.each(abs, -5) == [5] * 8 and world.share(16) == slice(0, 2)
    with world.alone():
        assert world.share(16) == slice(0, 16)
        world.sum(world.broadcast(np.zeros(1000, np.float32)))
    assert world.size == 8 and world.traffic == [4000, 4000]


@pytest.mark.parametrize("anytime", [0, 10**6])
def test_the_scored_text_fills_one_round_and_outlasts_the_score_at_each_depth(anytime, data):
    cfg = tiny_config(data_path=str(data), vocab_size=0, ttt_enabled=True, ttt_lora_rank=2, anytime_max_tokens=anytime)
    corpus = elt.load_corpus(cfg)
    cfg, corpus = stand_ins.one_round(cfg, corpus, corpus.train.read(0, 5000))
    tokens = corpus.val.read(0, len(corpus.val))
    rounds = elt.document_rounds(random_model(), cfg, np.append(tokens, [1, 5, 5]), elt.World())
    assert len(rounds) == 2 and rounds[0].targets.stop >= len(tokens) - 1
    assert cfg.anytime_max_tokens == (anytime and (len(tokens) - 1) // 2)


def test_ranks_that_are_only_pretended_need_no_room(tmp_path, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000000")
    arguments = tiny_config(), tmp_path, elt.World()
    with pytest.raises(elt.UserError, match="memory needs"):
        elt.check_room(*arguments)
    stand_ins.room_for_one_rank(elt.check_room, *arguments)


def test_web_pages_keep_all_of_the_text():
    train, val = stand_ins.web_pages(lambda size: (["ab" * size], ["c" * size]), 100_000)
    assert "".join(val + train) == "ab" * 100_000 + "c" * 100_000
    assert np.median([len(page) for page in train]) == pytest.approx(stand_ins.PAGE_MEDIAN_CHARACTERS, rel=0.3)


@pytest.mark.parametrize(
    "words, cause",
    [
        ("PRESET=tiny", "make gpu-rehearse"),
        ("SEEDS=1", "no KNOB=VALUE"),
        ("ARTIFACT=model.elt --steps-only", "ARTIFACT"),
    ],
)
def test_what_cannot_be_rehearsed_is_named_before_anything_is_written(words, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert dispatch(["bench", "rehearse", *words.split()]) == 1
    assert cause in capsys.readouterr().err and not any(tmp_path.iterdir())
