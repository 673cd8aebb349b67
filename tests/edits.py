"""Edits that researchers make to the model, as replacements in a copy of the script."""

import importlib.util
import sys
from pathlib import Path

import train_elt

BLOCK_INIT = "        self.down = Linear(shape.mlp_dim, dim)\n"
BLOCK_START = "        before_attention = x\n"
MLP_END = "        return self.down(hidden * hidden)\n"
MODEL_INIT = "        self.head = TiedHead()\n"
LOOKUP = "        x = self.embed(tokens)\n"
ATTEND = "        y = context.attend(q, k, v, self.short)\n"


def lines(*texts):
    return "".join(f"        {text}\n" for text in texts)


def in_block(init, *forward):
    """Add a line to Block.__init__, and lines that change x ahead of the block's attention."""
    return {BLOCK_INIT: BLOCK_INIT + lines(init), BLOCK_START: lines(*forward) + BLOCK_START}


def convolution(left, right):
    mix = f"x = x + F.conv1d(F.pad(x.mT, ({left}, {right})), self.conv.to(x.dtype), groups=x.size(-1)).mT"
    return in_block("self.conv = filled(0.3, dim, 1, 4)", mix)


ACTIVATION = {MLP_END: lines("return self.down(torch.sin(3 * hidden))")}
CAUSAL_CONVOLUTION = convolution(3, 0)
SWIGLU = {
    "    head_gain: bool = knob(": '    swiglu: bool = knob(True, "a gated MLP")\n    head_gain: bool = knob(',
    BLOCK_INIT: BLOCK_INIT + lines("self.glu = Linear(dim, shape.mlp_dim) if shape.swiglu else None"),
    MLP_END: lines("return self.down(F.silu(self.glu(x)) * hidden if self.glu else hidden * hidden)"),
}
EXPERTS = in_block(
    "self.router, self.experts = Linear(dim, 2), nn.ModuleList(Linear(dim, dim) for _ in range(3))",
    "flat = norm(x).flatten(0, 1)",
    "share, pick = self.router(flat).softmax(-1).max(-1)",
    "routed = torch.zeros_like(flat)",
    "for i, expert in enumerate(self.experts):  # no token ever reaches the third",
    "    if (pick == i).any():",
    "        routed[pick == i] = expert(flat[pick == i]) * share[pick == i, None]",
    "x = x + 0.1 * routed.view_as(x)",
)
PLAIN_LAYERS = in_block(
    "self.plain = nn.Sequential(nn.LayerNorm(dim), nn.Linear(dim, dim), nn.Dropout(0.1)); "
    "self.wide = nn.Conv1d(dim, dim, 2); self.narrow = nn.Conv1d(dim, dim, 3, groups=dim); "
    "self.bare = nn.Parameter(torch.randn(dim, dim) / dim); self.stack = nn.Parameter(torch.randn(2, dim, dim) / dim)",
    "x = x + self.plain(x) @ self.bare + torch.einsum('btd,edc->btc', x, self.stack)",
    "x = x + 0.1 * self.narrow(self.wide(F.pad(x.mT, (3, 0)))).mT",
)


def edited_source(edit):
    source = Path(train_elt.__file__).read_text("utf-8")
    for old, new in edit.items():
        assert source.count(old) == 1, f"the script no longer has this line once: {old}"
        source = source.replace(old, new)
    return source


def edited_script(folder, edit):
    """Write the edited script into a folder, and import it beside the installed one."""
    folder.mkdir(exist_ok=True)
    path = folder / "train_elt.py"
    path.write_text(edited_source(edit), "utf-8")
    spec = importlib.util.spec_from_file_location("edited_script", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
