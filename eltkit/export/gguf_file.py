"""A stock model as one GGUF file, with its matrices in bfloat16."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig

from eltkit.export.conventions import special_tokens
from eltkit.export.stock_tokenizer import chat_template, llama_cpp_caveat, piece_names, proto_of
from eltkit.export.unroll import Stock
from eltkit.runs import Run
from eltkit.runs.folder import read_run
from train_elt import Tokenizer

ARCHITECTURE = gguf.MODEL_ARCH.QWEN3


def add_shape(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    # llama.cpp's Qwen3 has no sliding window, so the context ends where the window would begin to slide.
    window = getattr(config, "sliding_window", None)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(window or config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    proto = proto_of(tokenizer)
    special = special_tokens(tokenizer)
    writer.add_tokenizer_model("llama")  # SentencePiece's BPE
    writer.add_token_list(piece_names(tokenizer))
    writer.add_token_scores([piece.score for piece in proto.pieces])
    writer.add_token_types([piece.type for piece in proto.pieces])  # GGUF numbers them as SentencePiece does
    writer.add_bos_token_id(special["bos"])
    writer.add_eos_token_id(special["eos"])
    writer.add_pad_token_id(special["pad"])
    writer.add_unk_token_id(special["unk"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(False)
    writer.add_add_space_prefix(proto.normalizer_spec.add_dummy_prefix)
    writer.add_description(llama_cpp_caveat(tokenizer))


def write_model(
    writer: gguf.GGUFWriter, stock: Stock, architecture: gguf.MODEL_ARCH, extras: dict[str, Tensor]
) -> None:
    """Finish a file that has its tokenizer. One weight at a time is in memory. `extras` have llama.cpp's names."""
    add_shape(writer, stock.config)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_BF16)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    their_names = gguf.get_tensor_name_map(architecture, stock.config.num_hidden_layers)
    dtypes = {}
    for name, parameter in stock.skeleton().named_parameters():
        is_matrix = parameter.ndim == 2  # llama.cpp wants the norms in float32
        dtypes[name] = torch.bfloat16 if is_matrix else torch.float32
        module, _, kind = name.rpartition(".")
        writer.add_tensor_info(
            f"{their_names[module]}.{kind}",
            parameter.shape,
            np.dtype(np.float32),
            parameter.numel() * dtypes[name].itemsize,
            raw_dtype=gguf.GGMLQuantizationType.BF16 if is_matrix else None,
        )
    for name, tensor in extras.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, dtype in dtypes.items():
        writer.write_tensor_data(stock.weight(name).to(dtype).contiguous().view(torch.uint8).numpy())
    for tensor in extras.values():
        writer.write_tensor_data(tensor.numpy())


def write_gguf(path: Path, stock: Stock, run: Run) -> None:
    with closing(gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[ARCHITECTURE])) as writer:
        writer.add_name(stock.title)
        add_tokenizer(writer, run.tokenizer)
        if "finetune" in read_run(run.folder).figures:  # llama.cpp holds a chat with any model that has a template
            writer.add_chat_template(chat_template(run.tokenizer))
        write_model(writer, stock, ARCHITECTURE, {})
