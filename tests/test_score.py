"""`elt score` on tiny random models, against a plain loop over their own logits."""

import copy
import io
import json
import math
import re
import shutil

import numpy as np
import pytest
import sentencepiece as spm
import torch
from support import write_shard

import train_elt as elt
from eltkit.cli import dispatch

pytest.importorskip("transformers")

import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from eltkit.score import Function, Predictions, cache, open_text, score, scorer, text
from eltkit.score.pretrained import network_of
from eltkit.score.vocabulary import TransformersVocabulary

WINDOW = 32
DOCUMENTS = [
    "the cat sat on the mat. " * 4,
    " a space first,  two more, a\ttab\nand a line ",
    "naïve 日本 🙂",
    "<s> and </s> and <unk> are text",
    "a",
    "b",
]
SMALL = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
LLAMA_LIKE = dict(SMALL, num_key_value_heads=2, head_dim=8)
ARCHITECTURES = {
    "gpt2": dict(n_embd=16, n_layer=2, n_head=2),
    "llama": LLAMA_LIKE,
    "gemma2": dict(LLAMA_LIKE, final_logit_softcapping=1.5, sliding_window=8),
    "granite": dict(LLAMA_LIKE, logits_scaling=4.0),
    "phi": SMALL,  # its head has a bias
    "mixtral": dict(LLAMA_LIKE, num_local_experts=4),
    "bert": SMALL,
}


def wrapped(tokenizer, **special):
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)


def byte_level(add_prefix_space=False, **special):
    pieces = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "th", "the", "ĠĠ"]
    merges = [("t", "h"), ("th", "e"), ("Ġ", "Ġ")]
    tokenizer = Tokenizer(models.BPE({piece: token for token, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    return wrapped(tokenizer, **{"eos_token": "</s>", **special})


def sentencepiece_style(byte_fallback=True):
    """It adds a space at the start, and its model finds the special tokens in text."""
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁the", *map(chr, range(33, 127))]
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return wrapped(tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def tiny_model(kind="llama", vocab_size=400, seed=0):
    sizes = dict(ARCHITECTURES[kind], vocab_size=vocab_size, max_position_embeddings=WINDOW)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    for parameter in model.requires_grad_(False).parameters():
        parameter.add_(torch.randn_like(parameter) * 0.3)
    return model.eval()


def tiny_network(model=None, tokenizer=None, **options):
    options = {"precision": "float32", **options}
    return network_of(model or tiny_model(), tokenizer or byte_level(), "tiny", **options)


def plain_nats(logits_of, vocabulary, documents, stride=WINDOW // 2):
    nats = 0.0
    for document in documents:
        tokens = torch.tensor([vocabulary.opener, *vocabulary.exact_tokens(document), vocabulary.ender])
        by_target = {}
        for start in range(0, len(tokens) - 1, stride):
            row = tokens[start : start + WINDOW + 1]
            log_probs = logits_of(row[None, :-1])[0].log_softmax(-1)
            for place, target in enumerate(row[1:]):
                by_target.setdefault(start + place, -log_probs[place, target].item())
        nats += sum(by_target.values())
    return nats


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    byte_level().save_pretrained(folder)
    return folder


def command(capsys, *words):
    status = dispatch(["score", *map(str, words)])
    printed = capsys.readouterr()
    return printed.err if status else printed.out


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma2", "granite", "phi", "mixtral"])
def test_the_network_scores_as_the_models_own_logits_do(kind):
    model = tiny_model(kind)
    network = tiny_network(copy.deepcopy(model), byte_level() if kind == "gpt2" else sentencepiece_style())
    result = score(network, DOCUMENTS, mixes=False)
    expected = plain_nats(lambda row: model(row).logits, network.vocabulary, DOCUMENTS)
    assert result.nn_nats == pytest.approx(expected, rel=1e-5)
    assert result.val_bytes == len("".join(DOCUMENTS).encode())
    assert network.bends_logits == (kind in ("gemma2", "granite"))


@pytest.mark.parametrize("stride", [1, 7, WINDOW])
def test_any_stride_scores_each_target_once_across_groups(stride, monkeypatch):
    monkeypatch.setattr(scorer, "GROUP_NUMBERS", 1000)
    model = tiny_model()
    network = tiny_network(stride=stride)
    expected = plain_nats(lambda row: model(row).logits, network.vocabulary, DOCUMENTS, stride)
    assert score(network, DOCUMENTS, mixes=False).nn_nats == pytest.approx(expected, rel=1e-5)


def test_bfloat16_keeps_logits_that_are_far_from_zero():
    model = tiny_model("gpt2")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight - 30, requires_grad=False)
    exact = score(tiny_network(copy.deepcopy(model)), DOCUMENTS, mixes=False)
    rounded = score(tiny_network(model, precision="bfloat16"), DOCUMENTS, mixes=False)
    assert rounded.nn_nats == pytest.approx(exact.nn_nats, rel=1e-3)


def test_the_mixer_is_the_scripts_decoder_over_the_stream_with_logits_wider_than_16_bits():
    network = tiny_network(tiny_model(vocab_size=70_000), sentencepiece_style())
    documents = ["a cat, a cat, a cat, a cat"]
    predictions = Predictions(network, documents)
    mixer = predictions.new_mixer(elt.Config())
    nats = 0.0
    for prediction in predictions:
        for log_probs, target in zip(prediction.log_probs, prediction.targets.tolist(), strict=True):
            nats -= math.log(mixer.predict(log_probs)[target])
            mixer.update(target)
    result = score(network, documents)
    assert result.nats == pytest.approx(nats, rel=1e-4)
    assert result.nats < result.nn_nats


@pytest.mark.parametrize(
    ("make", "added"), [(byte_level, b""), (lambda: byte_level(True), b" "), (sentencepiece_style, b" ")]
)
def test_pieces_spell_the_text_and_special_strings_stay_text(make, added):
    vocabulary = TransformersVocabulary(make(), "tiny")
    for document in DOCUMENTS:
        tokens = vocabulary.exact_tokens(document)
        assert b"".join(vocabulary.pieces[token] for token in tokens) == added + document.encode()
        assert vocabulary.special.isdisjoint(tokens)


def test_a_tokenizer_that_loses_text_is_refused_by_name():
    lower_case = byte_level()
    lower_case.backend_tokenizer.normalizer = normalizers.Lowercase()
    for tokenizer in lower_case, sentencepiece_style(byte_fallback=False):
        with pytest.raises(elt.UserError, match=r"tokenizer of tiny cannot give the text back.*'\\xc9t'"):
            score(tiny_network(tokenizer=tokenizer), ["fine", "the Ét"])


def test_settings_that_cannot_work_are_refused():
    with pytest.raises(elt.UserError, match="neither a BOS nor an EOS"):
        tiny_network(tokenizer=byte_level(eos_token=None))
    with pytest.raises(elt.UserError, match="gives 100 logits, and its tokenizer needs 260"):
        tiny_network(tiny_model(vocab_size=100))
    with pytest.raises(elt.UserError, match="over the 32 positions"):
        tiny_network(window=33)
    with pytest.raises(elt.UserError, match="stride of 33"):
        tiny_network(stride=33)


def test_a_model_that_sees_ahead_is_refused_and_nothing_is_kept(tmp_path):
    with pytest.raises(elt.UserError, match="not causal.*attention"):
        score(tiny_network(tiny_model("bert"), cache=tmp_path), DOCUMENTS)
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_fails_on_its_window_says_so():
    model = tiny_model("gpt2")
    model.config.n_positions = 64
    with pytest.raises(elt.UserError, match="on rows of 64 tokens, so try another --window"):
        score(tiny_network(model), DOCUMENTS)


def test_a_model_with_no_linear_head_is_scored_as_a_function():
    model = tiny_model()
    model.lm_head = torch.nn.Sequential(model.lm_head)
    expected = score(tiny_network(), DOCUMENTS, mixes=False).nn_nats
    assert score(tiny_network(model), DOCUMENTS, mixes=False).nn_nats == pytest.approx(expected, rel=1e-5)


def test_a_function_gets_whole_windows_and_the_scripts_byte_count(data):
    corpus = elt.load_corpus(elt.Config(data_path=str(data)))
    table = torch.randn(corpus.tokenizer.size, corpus.tokenizer.size)
    shapes = set()

    def bigrams(tokens):
        shapes.add(tokens.shape)
        return table[tokens]

    result = score(Function(bigrams, data / "tokenizer.model", WINDOW), open_text(data))
    stream = np.append(corpus.val.read(0, len(corpus.val)), corpus.tokenizer.bos_id).astype(np.int64)
    assert result.nn_nats == pytest.approx(-table.log_softmax(-1)[stream[:-1], stream[1:]].sum().item(), rel=1e-5)
    assert result.val_bytes == corpus.tokenizer.byte_counts(stream).sum()
    assert result.masked_tokens == 0
    assert shapes == {(1, WINDOW)}


TABLE = torch.randn(260, 260)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda tokens: TABLE[tokens] + 0.01 * TABLE[tokens.roll(-1, 1)], "not causal"),
        (lambda tokens: TABLE[tokens.roll(-1, 1)] @ TABLE, "not causal"),
        (lambda tokens: TABLE[tokens] + TABLE[tokens.roll(-1, 1)] * (torch.arange(WINDOW) > 20)[:, None], "not causal"),
        (lambda tokens: torch.dropout(TABLE[tokens], 0.1, train=True), "other logits each time"),
        (lambda tokens: TABLE[tokens].mean(), r"must give logits \[1, 32, V\], and gave \[\]"),
        (lambda tokens: TABLE[tokens] * math.nan, "not finite"),
    ],
)
def test_a_function_that_gives_no_code_length_is_refused(function, problem):
    with pytest.raises(elt.UserError, match=problem):
        score(Function(function, byte_level(), WINDOW), DOCUMENTS)


def test_a_function_that_learns_from_its_calls_is_refused():
    """Windows overlap and come in any order, so it would have met its targets."""
    table = TABLE.clone()

    def learns(tokens):
        logits = table[tokens]
        before, after = tokens[0, :-1], tokens[0, 1:]
        table[before, after] += before != after
        return logits

    with pytest.raises(elt.UserError, match="not causal"):
        score(Function(learns, byte_level(), WINDOW), DOCUMENTS)


def test_a_leak_through_a_buffer_is_not_taken_for_rounding():
    keys = torch.zeros(2, WINDOW, 260)  # like a static cache of keys, read with no mask

    def attends(tokens):
        keys[:1].copy_(TABLE[tokens])
        return TABLE[tokens] + torch.cat([keys]).mean((0, 1))

    with pytest.raises(elt.UserError, match="not causal"):
        score(Function(attends, byte_level(), WINDOW), DOCUMENTS)


def test_a_scripts_own_model_may_mask_tokens_and_keeps_its_random_state(data):
    sp = spm.SentencePieceProcessor(model_file=str(data / "tokenizer.model"))
    table = torch.zeros(sp.vocab_size(), sp.vocab_size())
    table[:, sp.unk_id()] = -math.inf
    random_state = torch.get_rng_state()
    result = score(Function(lambda tokens: table[tokens], sp, WINDOW), DOCUMENTS)
    assert result.nn_nats == pytest.approx(result.val_tokens * math.log(sp.vocab_size() - 1))
    assert result.nats < result.nn_nats
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_bare_function_or_a_path_gets_its_cause(data):
    with pytest.raises(elt.UserError, match="wrap your own in a Function"):
        score(tiny_model(), DOCUMENTS)
    with pytest.raises(elt.UserError, match="open_text"):
        score(tiny_network(), data)


def test_a_function_whose_rounding_moves_with_later_tokens_is_scored():
    def rounds(tokens):
        later = TABLE[tokens].mean(1, keepdim=True)
        return (TABLE[tokens] + later) @ TABLE / 16 - later @ TABLE / 16

    network = Function(rounds, byte_level(), WINDOW)
    expected = plain_nats(lambda row: TABLE[row] @ TABLE / 16, network.vocabulary, DOCUMENTS)
    assert score(network, DOCUMENTS, mixes=False).nn_nats == pytest.approx(expected, rel=1e-5)


def cached_score(folder, model=None, documents=DOCUMENTS, **options):
    """The nats, and how many passes the network's body ran for them."""
    network = tiny_network(model, cache=folder, **options)
    passes = []
    network.model.register_forward_pre_hook(lambda *_: passes.append(1))
    return score(network, documents, mixes=False).nn_nats, len(passes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_cache_gives_the_same_score_with_no_pass(precision, tmp_path):
    nats, passes = cached_score(tmp_path, precision=precision)
    assert passes
    assert cached_score(tmp_path, precision=precision) == (nats, 0)


def test_the_cache_is_never_stale(tmp_path):
    def one_weight_changed():
        model = tiny_model()
        model.model.norm.weight[0] += 1
        return dict(model=model)

    def another_config():
        config = copy.deepcopy(tiny_model().config)
        config.rms_norm_eps = 0.5
        model = type(tiny_model())(config).eval()
        model.load_state_dict(tiny_model().state_dict())
        return dict(model=model)

    before, _ = cached_score(tmp_path)
    options = [dict(window=16), dict(stride=5), dict(precision="bfloat16"), dict(documents=["c", *DOCUMENTS])]
    for change in one_weight_changed, another_config, *(option.copy for option in options):
        nats, _ = cached_score(tmp_path, **change())
        assert nats == pytest.approx(cached_score(None, **change())[0], rel=1e-7)
        assert nats != before


def test_damaged_entries_are_computed_again(tmp_path):
    nats, _ = cached_score(tmp_path)
    cut, emptied, flipped, swapped, other, *_ = sorted(tmp_path.glob("*/*"))
    cut.write_bytes(cut.read_bytes()[:-64])
    emptied.write_bytes(b"")
    flipped.write_bytes(bytes(8) + flipped.read_bytes()[8:])
    swapped.write_bytes(other.read_bytes())
    assert cached_score(tmp_path)[0] == pytest.approx(nats, rel=1e-7)
    assert cached_score(tmp_path)[1] == 0


def test_the_cache_never_fills_its_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "SPARE_BYTES", shutil.disk_usage(tmp_path).total)
    assert cached_score(tmp_path) == cached_score(None)
    assert list(tmp_path.glob("*/*")) == []


def write_normalised(folder, documents):
    """Validation shards alone, from a tokenizer that normalises as the challenge's does."""
    proto = io.BytesIO()
    options = dict(model_type="bpe", vocab_size=280, byte_fallback=True, minloglevel=2)
    spm.SentencePieceTrainer.train(sentence_iterator=iter(DOCUMENTS[:1]), model_writer=proto, **options)
    folder.mkdir()
    (folder / "tokenizer.model").write_bytes(proto.getvalue())
    write_shard(folder / "x_val_000000.bin", elt.Tokenizer(proto.getvalue()).stream(documents))
    return open_text(folder)


def test_the_mask_follows_from_the_datas_tokenizer_alone(data, tmp_path):
    normalised = write_normalised(tmp_path / "data", ["the  cat\nsat", "ﬁne"])
    assert list(normalised) == ["the cat sat", "fine"]
    lost = [b"\n", b"a\tb", b"  ", "ﬁ".encode(), "\xa0".encode()]
    kept = [b"", b" ", b" zebra", "é".encode(), "\u0301".encode(), b"\xe6\x97", b" \xe6 "]
    assert normalised.cannot_hold(lost + kept).tolist() == [True] * len(lost) + [False] * len(kept)
    assert not open_text(data).cannot_hold(lost + kept).any()

    network = tiny_network()
    [prediction] = Predictions(network, normalised)
    assert prediction.log_probs[:, network.vocabulary.pieces.index(b"\n")].max() < -30
    assert prediction.log_probs.exp().sum(1).allclose(torch.tensor(1.0))


@pytest.mark.parametrize("block_tokens", [7, 100, 2**18])
@pytest.mark.parametrize("caseops", [False, True])
def test_the_text_is_whole_however_blocks_cut_it(block_tokens, caseops, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_TOKENS", block_tokens)
    documents = [*DOCUMENTS, "NASA and McCoy"]
    tokenizer = elt.train_tokenizer(documents[:1], 300, caseops)
    found = list(text.documents_of(elt.Stream({"val": tokenizer.stream(documents)}), tokenizer))
    assert "".join(found) == "".join(documents)
    assert (found == documents) == (block_tokens > 7)


def test_the_command_scores_whole_documents_within_max_bytes(saved, data, tmp_path, capsys):
    documents = list(open_text(data))
    two = len("".join(documents[:2]).encode())
    words = [saved, "--data", data, "--cache", tmp_path, "--precision", "float32"]
    report = json.loads(command(capsys, *words, "--max-bytes", two + 5, "--json"))
    expected = score(tiny_network(), documents[:2])
    assert (report["val_bytes"], report["documents"], report["window"]) == (two, 2, WINDOW)
    assert (report["nn_bpb"], report["val_bpb"]) == pytest.approx((expected.nn_bpb, expected.val_bpb), rel=1e-5)
    assert f"{report['val_bpb']:.5f}" in command(capsys, *words, "--max-bytes", two)
    assert "holds no whole document" in command(capsys, *words, "--max-bytes", 10)

    assert dispatch(["bench", "mixer", "gain", "--model", *map(str, words), "--max-bytes", str(two)]) == 0
    [default] = [line for line in capsys.readouterr().out.splitlines() if "the mixer" in line]
    assert f"{report['val_bpb']:.5f}" in default


def test_held_out_text_is_neither_validation_nor_calibration_text(data):
    held_out = open_text(data, split="train")
    rest = "".join(text.documents_of(held_out.corpus.train, held_out.corpus.tokenizer))
    assert rest + "".join(held_out) == "".join(
        text.documents_of(open_text(data).corpus.train, held_out.corpus.tokenizer)
    )
    samples = list(held_out.training_samples(20))
    places = [rest.index(sample) for sample in samples]
    assert len(samples) == 20 and max(places) > 0.9 * len(rest)


def test_a_cap_on_the_model_reports_what_quantization_loses(saved, data, tmp_path, capsys):
    words = [saved, "--data", data, "--cache", tmp_path / "cache", "--max-bytes", 1500, "--calibration-tokens", 200]
    whole = json.loads(command(capsys, *words, "--json"))
    tight = json.loads(command(capsys, *words, "--json", "--max-model-bytes", 9000))
    assert tight["model_bytes"] <= 9000
    assert tight["float_nn_bpb"] == whole["nn_bpb"]
    assert tight["quantization_loss_bpb"] == tight["nn_bpb"] - whole["nn_bpb"] != 0
    roomy = command(capsys, *words, "--max-model-bytes", 18000, "--recipe", "rowwise")
    assert 0 < float(re.search(r"KL of ([\d.]+)", roomy)[1]) < tight["kl_bpb"]
    assert "cannot fit in 100 bytes" in command(capsys, *words, "--max-model-bytes", 100)

    shutil.copytree(data, tmp_path / "data", ignore=shutil.ignore_patterns("*_train_*"))
    no_training_text = [*words, "--data", tmp_path / "data", "--max-model-bytes", 9000]
    assert "calibration needs training text" in command(capsys, *no_training_text)


def edit_config(folder, **fields):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def with_own_code(folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    edit_config(folder, model_type="own", auto_map={"AutoConfig": "own.A", "AutoModelForCausalLM": "own.B"})


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (shutil.rmtree, "is no folder"),
        (lambda folder: (folder / "config.json").unlink(), "holds no config.json"),
        (lambda folder: (folder / "config.json").write_text("{"), "config.json of"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "cannot be loaded"),
        (lambda folder: [path.unlink() for path in folder.glob("tokenizer*")], "tokenizer"),
        (lambda folder: edit_config(folder, model_type="t5"), "no causal language model: its architecture is t5"),
        (lambda folder: edit_config(folder, model_type="bert"), "not causal: it is a bert encoder"),
        (lambda folder: edit_config(folder, model_type="future"), "does not know the architecture"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "model.layers.2.input_layernorm.weight is missing"),
        (lambda folder: edit_config(folder, vocab_size=500), "of another size"),
        (with_own_code, "needs code of its own, which is never run"),
    ],
)
def test_a_bad_model_gets_its_cause(damage, problem, saved, data, tmp_path, capsys):
    folder = shutil.copytree(saved, tmp_path / "model")
    damage(folder)
    assert problem in command(capsys, folder, "--data", data, "--no-cache")


def test_an_offline_hub_is_named(data, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "offline" in command(capsys, "nobody/nothing", "--data", data)


def test_bad_data_gets_its_cause(saved, data, tmp_path, capsys):
    assert f"--data {tmp_path}/none is no folder" in command(capsys, saved, "--data", tmp_path / "none")
    assert "holds no *_val_*.bin" in command(capsys, saved, "--data", tmp_path)
    shutil.copy(data / "demo_val_000000.bin", tmp_path)
    assert "set --tokenizer" in command(capsys, saved, "--data", tmp_path)
    other = tmp_path / "other.model"
    other.write_bytes(elt.train_tokenizer(open_text(data), 400).proto)
    assert "not made by this tokenizer" in command(capsys, saved, "--data", tmp_path)
    assert "cannot be written" in command(capsys, saved, "--data", data, "--cache", other)


@pytest.mark.slow
def test_distilgpt2_scores_as_its_own_logits_do(tmp_path):
    from eltkit.score import load_network

    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name).requires_grad_(False)
    network = load_network(name, WINDOW, precision="bfloat16", cache=tmp_path)
    documents = [*DOCUMENTS, "It ends with <|endoftext|> as text."]
    expected = plain_nats(lambda row: model(row).logits, network.vocabulary, documents)
    assert score(network, documents).nn_nats == pytest.approx(expected, rel=5e-3)
