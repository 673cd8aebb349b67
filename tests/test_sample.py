"""Drawing tokens, batches, streamed text and `elt sample`."""

import dataclasses
import itertools
import json

import pytest
import torch
from support import EVERY_PIECE
from test_kvcache import RECORD_PIECES, random_model

from eltkit import sample
from eltkit.cli import dispatch
from eltkit.runs import open_run
from eltkit.sample import GREEDY, Sampling, complete, generate, stream_text, stream_tokens
from eltkit.sample.speculative import speculate
from train_elt import UserError

PROMPTS = [[1, 7, 9, 200, 31, 8, 8, 40, 41, 42], [1], [5, 6, 7], [1]]


def restless_model(**fields):
    """Its layers outweigh its embedding. Otherwise greedy decoding would only repeat the last token."""
    model = random_model(**EVERY_PIECE | RECORD_PIECES, attn_window=12, seed=2, **fields)
    for block in model.blocks:
        block.scales[0].mul_(8)
    return model


@pytest.fixture(scope="module")
def model():
    return restless_model()


@pytest.fixture(scope="module")
def run(tiny_run):
    return open_run(tiny_run)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def uncached_greedy(model, prompt, count, loops):
    tokens = list(prompt)
    for _ in range(count):
        row = torch.tensor([tokens])
        tokens.append(int(model.logits(model(row, loops), row)[0, -1].argmax()))
    return tokens[len(prompt) :]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 0, 2, 3]),
        (Sampling(temperature=0.5), [1, 16, 0, 4, 9]),
        (Sampling(temperature=1e-300), [0, 1, 0, 0, 0]),
        (GREEDY, [0, 1, 0, 0, 0]),
        (Sampling(top_k=2), [0, 4, 0, 0, 3]),
        (Sampling(top_k=99), [1, 4, 0, 2, 3]),
        (Sampling(top_p=0.75), [0, 4, 0, 2, 3]),
        (Sampling(top_p=1e-9), [0, 1, 0, 0, 0]),
        (Sampling(top_k=3, top_p=0.75), [0, 4, 0, 0, 3]),
    ],
)
def test_tokens_are_drawn_in_the_right_proportions(sampling, weights):
    logits = torch.tensor([1.0, 4, 0, 2, 3]).log().expand(20_000, -1)
    shares = sampling.draw(logits, seeded(0)).bincount(minlength=5) / len(logits)
    expected = torch.tensor(weights) / sum(weights)
    torch.testing.assert_close(shares, expected, atol=0.012, rtol=0)
    assert not shares[expected == 0].any()


@pytest.mark.parametrize("loops", [1, 3])
def test_a_greedy_batch_equals_uncached_decoding_of_each_prompt(model, loops):
    expected = [uncached_greedy(model, prompt, 8, loops) for prompt in PROMPTS]
    assert len(set(expected[0])) > 1
    assert generate(model, PROMPTS, 8, loops=loops, sampling=GREEDY) == expected


def test_a_row_ends_with_its_stop_token_and_the_others_go_on(model):
    whole = generate(model, PROMPTS, 10, sampling=GREEDY)
    stop = whole[0][2]
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in whole]
    assert len({len(row) for row in expected}) > 1
    assert generate(model, PROMPTS, 10, sampling=GREEDY, stop=stop) == expected


@pytest.mark.parametrize("lookahead", [1, 4])
def test_speculation_gives_the_greedy_tokens(model, lookahead):
    rounds = list(itertools.islice(speculate(model, PROMPTS[0], 0, lookahead), 20))
    assert len(set(map(len, rounds))) > 1, "some drafts must hold and some must fail"
    tokens = list(itertools.chain(*rounds))
    assert [tokens] == generate(model, PROMPTS[:1], len(tokens), sampling=GREEDY)
    options = {"loops": 2, "stop": generate(model, PROMPTS[:1], 4, loops=2, sampling=GREEDY)[0][-1]}
    expected = generate(model, PROMPTS[:3], 7, sampling=GREEDY, **options)
    assert generate(model, PROMPTS[:3], 7, sampling=Sampling(0, lookahead=lookahead), **options) == expected


def test_the_benchmark_compares_equal_tokens(tiny_run, capsys):
    assert dispatch(["bench", "sample", "--run", str(tiny_run), "--tokens", "6", "--batch", "2"]) == 0
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in capsys.readouterr().out.splitlines()[2:]]
    names = "uncached", "cached", "lookahead 2", "lookahead 4", "lookahead 8"
    assert {row[0]: row[-1] for row in rows if row[1] == "3"} == dict.fromkeys(names, "100.0%")


def test_the_generator_alone_decides_the_draws(model):
    state = torch.get_rng_state()
    first, again, other = (generate(model, PROMPTS, 6, generator=seeded(seed)) for seed in (1, 1, 2))
    assert first == again != other
    assert first[1] != first[3], "equal prompts are sampled independently"
    assert torch.equal(state, torch.get_rng_state())


def test_a_model_in_training_is_left_as_it_was():
    model = random_model().requires_grad_(True)
    model.compiles = model.recomputes = True
    for _ in stream_tokens(model, PROMPTS, 2):
        assert torch.is_grad_enabled() and model.compiles and model.recomputes


@pytest.mark.parametrize(("prompts", "problem"), [([[1], []], "at least one token"), ([[1, 512]], "outside 0 to 511")])
def test_impossible_prompts_are_refused(model, prompts, problem):
    with pytest.raises(UserError, match=problem):
        generate(model, prompts, 1)


def test_a_string_is_not_taken_for_a_batch_of_letters(run):
    with pytest.raises(UserError, match="list of strings"):
        complete(run, "The city")


def test_a_flat_model_has_one_pass():
    with pytest.raises(UserError, match="flat"):
        generate(random_model(l_max=1), PROMPTS, 1, loops=2)


def test_streamed_text_never_splits_a_character(run, monkeypatch):
    tokens = run.tokenizer.encode(["é日本"])[0]
    monkeypatch.setattr(sample, "stream_tokens", lambda *_, **__: ({0: token} for token in tokens[:-1]))
    assert [text for _, text in stream_text(run, [""])] == ["é", "日", "\ufffd"]


def test_text_ends_where_the_model_opens_another_document(run):
    model = random_model(vocab_size=run.tokenizer.size)
    model.logits = lambda *_: torch.eye(run.tokenizer.size)[[run.tokenizer.bos_id]] * 100
    assert complete(dataclasses.replace(run, model=model), ["a"], 10**9) == [""]


def test_many_prompts_go_in_batches_that_keep_their_order(run, monkeypatch):
    prompts = ["def f", "class", "import", "x = ", "def f"]
    whole = complete(run, prompts, 4, sampling=GREEDY)
    monkeypatch.setattr(sample, "BATCH_ROWS", 2)
    assert complete(run, prompts, 4, sampling=GREEDY) == whole
    drawn = complete(run, [""] * 4, 8, seed=1)
    assert drawn[:2] != drawn[2:], "a batch goes on with the random numbers, and does not repeat them"
    streamed = list(stream_text(run, [""] * 4, 8, seed=1))
    assert ["".join(text for row, text in streamed if row == at) for at in range(4)] == drawn


def test_the_first_of_many_samples_needs_one_batch(run, monkeypatch):
    sizes = []
    monkeypatch.setattr(sample, "stream_tokens", lambda _, rows, *__, **___: sizes.append(len(rows)) or ())
    next(sample.completions(run, [""] * 100_000, 8, 0, GREEDY, None))
    assert sizes == [64]


def test_the_command_prints_what_python_returns(tiny_run, run, capsys):
    command = ["sample", str(tiny_run), "--max-tokens", "12", "--seed", "3", "--loops", "2", "--top-k", "20"]
    options = {"loops": 2, "seed": 3, "sampling": Sampling(top_k=20)}
    assert dispatch([*command, "--prompt", "def f"]) == 0
    assert capsys.readouterr().out == "def f" + complete(run, ["def f"], 12, **options)[0] + "\n"
    assert dispatch([*command, "--prompt", "a\n", "--prompt", "", "--samples", "2", "--json"]) == 0
    prompts, rows = ["a\n", "a\n", "", ""], map(json.loads, capsys.readouterr().out.splitlines())
    expected = zip(prompts, complete(run, prompts, 12, **options), strict=True)
    assert [(row["prompt"], row["completion"]) for row in rows] == list(expected)


@pytest.mark.parametrize(
    ("option", "problem"),
    [
        ("--temperature=nan", "temperature"),
        ("--top-p=0", "top-p"),
        ("--top-k=-1", "top-k"),
        ("--lookahead=4", "greedy"),
        ("--lookahead=65", "0 to 64"),
        ("--loops=0", "--loops"),
        ("--samples=0", "--samples"),
        ("--samples=1000001", "1 to 1,000,000"),
        ("--loops=1000000000", "1 to 256"),
        (f"--max-tokens={10**30}", "new tokens"),
        ("--max-tokens=-1", "new tokens"),
        ("--seed=-1", "seed"),
        ("--prompt=\udcff", "not UTF-8"),
    ],
)
def test_bad_options_are_named(tiny_run, capsys, option, problem):
    assert dispatch(["sample", str(tiny_run), option]) == 1
    output = capsys.readouterr()
    assert problem in output.err and not output.out
