"""Score a Hugging Face causal model on a folder's validation text, in bits per byte, alone and with the mixer."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

from eltkit.arguments import add_number, at_least
from eltkit.score.capped import Cap, score_capped
from eltkit.score.hub import load_pretrained
from eltkit.score.network import Network
from eltkit.score.pretrained import network_of
from eltkit.score.quantize import CALIBRATION_TOKENS, RECIPES
from eltkit.score.scorer import score
from eltkit.score.text import open_text
from eltkit.tables import counted, table
from train_elt import keep_freed_memory


def add_network_arguments(parser: argparse.ArgumentParser) -> None:
    count = dict[str, Any](type=at_least(1), metavar="N")
    parser.add_argument("--max-bytes", **count, help="of text: stop at the last document that ends within this many")
    parser.add_argument("--split", choices=["val", "train"], default="val", help="train: held-out training text")
    parser.add_argument("--window", **count, default=0, help="in tokens (default: the model's, up to 2,048)")
    parser.add_argument("--stride", **count, default=0, help="new tokens in each later window (default: half of it)")
    precisions = ["auto", "bfloat16", "float32"]
    parser.add_argument("--precision", choices=precisions, default="auto", help="auto: bfloat16 where it is native")
    cache = "where the network's states are kept (%(default)s)"
    parser.add_argument("--cache", type=Path, default=Path("runs/score"), metavar="DIR", help=cache)
    parser.add_argument("--no-cache", dest="cache", action="store_const", const=None, help="keep none")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the hub, or a folder")
    parser.add_argument("--data", required=True, type=Path, metavar="DIR", help="a folder of shards")
    parser.add_argument("--tokenizer", default="", metavar="FILE", help="the shards', if the folder does not hold it")
    add_network_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    cap = parser.add_argument_group("quantization")
    cap.add_argument("--max-model-bytes", type=at_least(1), metavar="N", help="of weights: quantize them to fit")
    cap.add_argument("--recipe", choices=RECIPES, default=RECIPES[0], help="%(default)s is ours")
    add_number(cap, "--calibration-tokens", CALIBRATION_TOKENS, 1, "of training text")


def run(args: argparse.Namespace) -> None:
    keep_freed_memory()
    text = open_text(args.data, args.max_bytes, args.split, args.tokenizer)
    next(iter(text), None)  # so that a limit that holds no document is refused before a download
    model, tokenizer = load_pretrained(args.model)

    def wrap(model: Any) -> Network:
        return network_of(model, tokenizer, args.model, args.window, args.stride, args.precision, args.cache)

    loss = None
    if args.max_model_bytes:
        cap = Cap(args.max_model_bytes, args.recipe, args.calibration_tokens)
        network, result, loss = score_capped(model, wrap, text, cap)
    else:
        network = wrap(model)
        result = score(network, text)
    report = {
        "model": args.model,
        "split": args.split,
        "nn_bpb": result.nn_bpb,
        "val_bpb": result.val_bpb,
        "val_bytes": result.val_bytes,
        "val_tokens": result.val_tokens,
        "documents": result.documents,
        "masked_tokens": result.masked_tokens,
        "window": network.window,
        "stride": network.stride,
        "precision": str(network.dtype).removeprefix("torch."),
    }
    if loss:
        report |= {"recipe": args.recipe, **loss._asdict()}
    print(json.dumps(report, indent=2) if args.json else summary(report))


def summary(report: dict[str, Any]) -> str:
    lines = [
        f"{counted(report['documents'], 'document')}, {report['val_bytes']:,} bytes, {report['val_tokens']:,} tokens; "
        f"window {report['window']:,}, stride {report['stride']:,}, {report['precision']}"
    ]
    if report["masked_tokens"]:
        lines.append(f"Out of the softmax: {counted(report['masked_tokens'], 'token')} that the text cannot hold")
    if "recipe" in report:
        lines.append(
            f"Quantized by {report['recipe']} to {report['model_bytes']:,} bytes, {report['bits_per_weight']:.2f} bits "
            f"a weight: it loses {report['quantization_loss_bpb']:.5f} bpb from {report['float_nn_bpb']:.5f}, with a "
            f"KL of {report['kl_bpb']:.5f} bpb"
        )
    rows = [[report["model"], f"{report['nn_bpb']:.5f}", f"{report['val_bpb']:.5f}"]]
    return "\n".join([*lines, "", table(["bits per byte", "nn_bpb: alone", "val_bpb: with the mixer"], rows)])
