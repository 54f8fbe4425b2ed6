"""Copies of the test model, each broken as real builds have been."""

import shutil

import gguf
import numpy as np

_Q8_BLOCK_BYTES, _Q8_SCALE_BYTES = 34, 2
_NOISE_STEPS = 16  # of the 127 that a weight may have either way


def _blocks(tensor):
    return tensor.data.reshape(-1, _Q8_BLOCK_BYTES)


def _add_noise(model):
    random = np.random.default_rng(0)
    for tensor in (tensor for tensor in model.tensors if ".ffn_" in tensor.name and "norm" not in tensor.name):
        weights = _blocks(tensor)[:, _Q8_SCALE_BYTES:].view(np.int8)
        weights[:] = np.clip(weights + random.normal(0, _NOISE_STEPS, weights.shape), -127, 127)


def _wrong_rotary_base(model):
    field = model.get_field("llama.rope.freq_base")
    field.parts[field.data[0]][:] = 10_000  # Llama 2's, and many engines' default


def _put_in_nans(model):
    next(tensor for tensor in model.tensors if tensor.name == "output_norm.weight").data[:] = np.nan


def _drop_the_roles(model):
    field = model.get_field("tokenizer.chat_template")
    text = field.parts[field.data[0]]
    template = b"{% for message in messages %}{{ message['content'] }} {% endfor %}{#"
    text[:] = np.frombuffer(template.ljust(len(text) - 2) + b"#}", np.uint8)


DAMAGES = {"noise": _add_noise, "rotary base": _wrong_rotary_base, "NaNs": _put_in_nans, "no roles": _drop_the_roles}


def damaged(model_file, damage, path):
    shutil.copy(model_file, path)
    DAMAGES[damage](model := gguf.GGUFReader(path, "r+"))
    model.data.flush()
    return path
