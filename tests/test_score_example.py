"""The page on the mixer in a competitor's script, run as a competitor would run it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import train_elt as elt

pytest.importorskip("tqdm")

from eltkit.score.excerpt import excerpt

PAGE = Path(__file__).parents[1] / "docs/your-script.md"
IMPORTS = """
import os
import numpy as np
import sentencepiece as spm
import torch
import torch.distributed as dist
import torch.nn.functional as F
"""
MAIN = """
rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world_size > 1:
    dist.init_process_group("gloo")
sp = spm.SentencePieceProcessor(model_file="tokenizer.model")
table, val_tokens = torch.load("model.pt")
nats = eval_mixed(lambda tokens: table[tokens], val_tokens, sp, 64, 5, rank, world_size, "cpu")
if rank == 0:
    print(nats)
if world_size > 1:
    dist.destroy_process_group()
"""
TWO_RANKS = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc_per_node=2"]


@pytest.mark.parametrize("launcher", [[], pytest.param(TWO_RANKS, marks=pytest.mark.slow)], ids=["one", "two"])
def test_the_pages_example_alone_in_a_folder_gives_our_mixers_nats(launcher, data, tmp_path):
    corpus = elt.load_corpus(elt.Config(data_path=str(data)))
    tokenizer = corpus.tokenizer
    tokens = torch.from_numpy(corpus.val.read(0, 1400).astype(np.int64))  # the second rank's last share is empty
    table = torch.randn(tokenizer.size, tokenizer.size, generator=torch.Generator().manual_seed(0))
    [example] = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    (tmp_path / "train_gpt.py").write_text(IMPORTS + excerpt() + example + MAIN, "utf-8")
    (tmp_path / "tokenizer.model").write_bytes(tokenizer.proto)
    torch.save((table, tokens), tmp_path / "model.pt")
    printed = subprocess.check_output([sys.executable, *launcher, "train_gpt.py"], cwd=tmp_path)

    mixer = elt.Mixer(elt.Config(), tokenizer.pieces, tokenizer.bos_id, int(tokens[0]))
    proposal = mixer.propose(tokens[1:].numpy())
    log_probs = table[tokens[:-1]].log_softmax(-1)
    evidence = elt.network_evidence(log_probs, torch.from_numpy(proposal.tokens).long(), tokens[1:])
    assert float(printed) == pytest.approx(mixer.score(proposal, evidence.numpy()).sum(), rel=1e-6)
    assert float(printed) < 0.9 * torch.nn.functional.nll_loss(log_probs, tokens[1:], reduction="sum")
