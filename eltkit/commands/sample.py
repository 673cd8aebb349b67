"""Generate text from a run's model, at any number of passes through its looped layers."""

import argparse
import json

from eltkit.arguments import MOST_LOOPS
from eltkit.errors import require
from eltkit.runs import Run, add_run_script, open_run
from eltkit.runs.folder import is_adapter

MOST_CONTINUATIONS = 10**6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="the folder of a finished run or fine-tuning")
    parser.add_argument("--prompt", action="append", metavar="TEXT", help="how the text starts; repeat it for a batch")
    parser.add_argument("--loops", type=int, metavar="L", help="passes through the looped layers (default: L_MAX)")
    parser.add_argument("--max-tokens", type=int, default=256, metavar="N", help="most new tokens (default: 256)")
    parser.add_argument("--temperature", type=float, default=1.0, metavar="T", help="0 is greedy (default: 1)")
    parser.add_argument("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="draw from the likeliest that sum to P")
    parser.add_argument("--lookahead", type=int, default=0, metavar="K", help="when greedy, draft K tokens at L = 1")
    parser.add_argument("--seed", type=int, help="makes the output repeatable (default: a fresh one)")
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="continuations of each prompt (default: 1)")
    parser.add_argument("--json", action="store_true", help='print {"prompt": ..., "completion": ...} lines')
    add_run_script(parser)


def open_model(args: argparse.Namespace) -> tuple[Run, str]:
    """And what is printed between a prompt and its continuation: a reply in a chat starts a line."""
    if not is_adapter(args.run):
        return open_run(args.run, args.run_script), ""
    from eltkit.pretrained import open_adapted

    adapted = open_adapted(args.run).for_inference()
    return adapted, "\n" if adapted.tokenizer.chats else ""


def run(args: argparse.Namespace) -> None:
    distinct = args.prompt or [""]
    most_samples = MOST_CONTINUATIONS // len(distinct)
    require(0 < args.samples <= most_samples, f"--samples {args.samples} is impossible: give 1 to {most_samples:,}")
    loops_fit = args.loops is None or 0 < args.loops <= MOST_LOOPS
    require(loops_fit, f"--loops {args.loops} is impossible: give 1 to {MOST_LOOPS}")
    from eltkit.sample import Sampling, completions, stream_text

    prompts = [prompt for prompt in distinct for _ in range(args.samples)]
    sampling = Sampling(args.temperature, args.top_k, args.top_p, args.lookahead)
    options = {"loops": args.loops or 0, "sampling": sampling, "seed": args.seed}
    opened, gap = open_model(args)
    if len(prompts) == 1 and not args.json:
        unprinted = prompts[0] + gap  # held back until the first step has accepted the arguments
        for _, text in stream_text(opened, prompts, args.max_tokens, **options):
            print(unprinted + text, end="", flush=True)
            unprinted = ""
        print(unprinted)
        return
    texts = completions(opened, prompts, args.max_tokens, **options)
    for number, (prompt, text) in enumerate(zip(prompts, texts, strict=True), 1):
        if args.json:
            print(json.dumps({"prompt": prompt, "completion": text}), flush=True)
        else:
            print(f"--- {number} of {len(prompts)}\n{prompt}{gap}{text}", flush=True)
