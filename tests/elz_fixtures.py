"""The runs behind tests/fixtures/format2. Run this file to write those fixtures afresh, but read their README first."""

import dataclasses
import functools
import hashlib
import json
import tempfile
from pathlib import Path
from typing import NamedTuple

import edits
import torch

import train_elt as elt
from eltkit import codec
from eltkit.codec import selfcheck
from eltkit.codec.networks import Path as Way
from eltkit.codec.text import exact_tokens
from eltkit.runs import open_run
from eltkit.scripts import load_script

FOLDER = Path(__file__).parent / "fixtures/format2"
RELEASED = FOLDER.with_name("released")
TEXT = (FOLDER / "text.txt").read_bytes()

MANY_OPERATIONS = edits.in_block(
    "self.plain = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.GLU()); "
    "self.conv = nn.Conv1d(dim, dim, 3); self.expert = Linear(dim, dim); "
    "self.table = nn.Embedding(97, dim); self.wave = torch.linspace(0.1, 2, dim).sin() * torch.arange(dim) ** 0.3",
    "slots = (context.tokens * 36313 ^ context.previous(context.tokens) << 3) % 97",
    "y = self.plain(x) + F.silu(self.table(slots)) * self.wave",
    "y += torch.cat([y[..., 4:].softmax(-1), y[..., :4].abs().add(1).log()], -1).roll(3, -1)",
    "y = torch.where(y > y.mean(-1, keepdim=True), y.cos(), F.elu(y)) / y.amax(-1, keepdim=True).clamp(min=1)",
    "y = y + self.conv(F.pad(x.mT, (2, 0))).mT",
    "y[x[..., 0] > 0] += self.expert(x[x[..., 0] > 0])",
    "x = x + 0.1 * y.cumsum(-1).tanh() + 0.1 * (y.square() + 1) ** -0.7",
)
TOP_EXPERTS = edits.in_block(
    "self.router, self.experts = Linear(dim, 3), nn.ModuleList(Linear(dim, dim) for _ in range(3))",
    "flat = x.flatten(0, 1)",
    "shares, picks = self.router(flat).softmax(-1).topk(2)",
    "routed = torch.zeros_like(flat)",
    "for i, expert in enumerate(self.experts):",
    "    rows, ranks = torch.where(picks == i)",
    "    routed.index_add_(0, rows, expert(flat[rows]) * shares[rows, ranks, None])",
    "x = x + routed.view_as(x)",
)
RUNNING_MEAN = edits.in_block("pass", "x = x + x.cumsum(1) / torch.arange(1, x.size(1) + 1)[:, None]")
SMALL = dict(num_layers=1, loop_start=0, loop_end=0, l_max=1, short_layers=(), mlp_only_layers=(), ngram_heads=())


class Case(NamedTuple):
    folder: str  # a released run
    knobs: dict
    text_bytes: int = len(TEXT)
    edit: dict | None = None  # with one, even an empty one, the model is made from the knobs and has noise as weights
    way: Way = Way.RECORDED


CASES = {
    "every-piece": Case("finished", dict(cache_enabled=True, cache_entropy_power=1.5)),
    "strides": Case("record", dict(ppm_enabled=False, eval_seq_len=24, eval_stride=16, eval_l=2)),
    "wide": Case(
        "finished",
        dict(model_dim=78, num_heads=3, num_kv_heads=1, mlp_mult=3.5, eval_seq_len=300, lane_start=2, input_smear=True)
        | dict(canonical_pairs=True),
        edit={},
    ),
    "boosts": Case("finished", dict(ngram_logits=True, overrun_step=0.25, eval_l=5), edit={}),
    "recall": Case("finished", dict(recall_after=2), 200, edit={}),
    "operations": Case("finished", SMALL, 200, MANY_OPERATIONS),
    "experts": Case("finished", SMALL, 12, TOP_EXPERTS, Way.CACHED),
    "running-mean": Case("finished", SMALL, 12, RUNNING_MEAN, Way.REREAD),
}


def noisy_model(script, cfg, tokenizer):
    """Each weight depends on its name alone, so on no release of torch."""
    model = script.Model(cfg).requires_grad_(False).eval()
    for name, parameter in model.named_parameters():
        noise = torch.tensor(list(hashlib.shake_128(name.encode()).digest(parameter.numel()))) - 128
        parameter.copy_(noise.view_as(parameter) / 512)
    model.use_tokenizer(tokenizer)
    return model


@functools.cache
def run_of(name):
    case = CASES[name]
    run = open_run(RELEASED / case.folder)
    run = dataclasses.replace(run, cfg=dataclasses.replace(run.cfg, ppm_memory_mb=4, **case.knobs))
    if case.edit is None:
        return run
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train_elt.py")
        path.write_text(edits.edited_source(case.edit), "utf-8")
        script = load_script(path)
    return dataclasses.replace(run, model=noisy_model(script, run.cfg, run.tokenizer))


def text_of(name):
    return TEXT[: CASES[name].text_bytes]


def blob_of(name):
    return (FOLDER / f"{name}.elz").read_bytes()


def stored_digest(name):
    return json.loads((FOLDER / "probabilities.json").read_bytes())[name]


def digest_of_probabilities(name):
    run = run_of(name)
    tokens = exact_tokens(run.tokenizer, text_of(name))
    remaining = iter(tokens)
    digest = hashlib.sha256()

    def next_token(probs):
        digest.update(probs)
        return next(remaining)

    codec.replay(run, len(tokens), next_token)
    return digest.hexdigest()


def write_fixtures():
    checks = dict(kernels=selfcheck.kernels_digest(), model=selfcheck.model_digest())
    checks |= dict(mixer=selfcheck.mixer_digest(elt), mixer_text=selfcheck.mixer_text_digest(elt))
    elt.write_json(selfcheck.EXPECTED, checks)
    for name in CASES:
        (FOLDER / f"{name}.elz").write_bytes(codec.compress(run_of(name), text_of(name)))
    elt.write_json(FOLDER / "probabilities.json", {name: digest_of_probabilities(name) for name in CASES})


if __name__ == "__main__":
    write_fixtures()
