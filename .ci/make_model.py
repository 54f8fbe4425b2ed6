"""Writes a tiny real model for llama-server: `python make_model.py OUT.gguf`. Needs gguf, numpy and huggingface_hub."""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch(name: str) -> bytes:
    return Path(hf_hub_download(MODEL, name)).read_bytes()


def add_settings(writer: gguf.GGUFWriter, config: dict) -> None:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(float(config["rope_theta"]))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def add_tokenizer(writer: gguf.GGUFWriter, config: dict) -> None:
    tokenizer = json.loads(fetch("tokenizer.json"))
    vocabulary, control = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if number in control else 1 for number in range(len(vocabulary))])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(json.loads(fetch("tokenizer_config.json"))["chat_template"])


def add_tensors(writer: gguf.GGUFWriter, config: dict) -> None:
    raw = fetch("model.safetensors")
    data_start = 8 + struct.unpack("<Q", raw[:8])[0]
    index = json.loads(raw[8:data_start])
    index.pop("__metadata__", None)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    for name, entry in index.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        tensor = (np.frombuffer(raw[start:end], "<u2").astype("<u4") << 16).view("<f4").reshape(entry["shape"])
        if count := heads.get(name.split(".")[-2]):  # rotary halves become interleaved pairs
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        kind = gguf.GGMLQuantizationType.Q8_0 if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), gguf.quantize(tensor, kind), raw_dtype=kind)


settings, output = json.loads(fetch("config.json")), gguf.GGUFWriter(sys.argv[1], "llama")
for add in (add_settings, add_tokenizer, add_tensors):
    add(output, settings)
output.write_header_to_file()
output.write_kv_data_to_file()
output.write_tensors_to_file()
output.close()
