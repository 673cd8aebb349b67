"""Other people's networks under our windows, byte counts, proof and mixer.

network = load_network("openai-community/gpt2")
print(score(network, open_text("data/datasets/fineweb10B_sp1024", max_bytes=100_000)).val_bpb)
"""

from eltkit.score.network import Function, Network
from eltkit.score.pretrained import load_network
from eltkit.score.scorer import Predictions, Result, score
from eltkit.score.text import Text, open_text

__all__ = ["Function", "Network", "Predictions", "Result", "Text", "load_network", "open_text", "score"]
