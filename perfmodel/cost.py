"""The time that one step of a server takes.

    step = a + b * U(tokens in the step) + c * prompt tokens + d * decoding requests
             + e * the decoders' context tokens + f * (prompt tokens * their depth) + g if it reads any prompt
             + h * prompt tokens if the step has under 32 tokens

`U(n) = 1 - 1 / (1 + p * (n - 1))` is the share of a mixture's other experts that n tokens call on, where some experts
are more popular than others. Each is read from memory once a step, so the second user costs far more than the
fiftieth. A dense model has b near 0.

llama.cpp hands a batch to BLAS, or to the GPU if the weights are not there, only from 32 tokens up. So 24 tokens may
take longer than 48. Most servers have an h of 0.
"""

from typing import NamedTuple

LARGE_BATCH_TOKENS = 32


class Cost(NamedTuple):
    """The coefficients of the formula above. All but `bend` are in seconds, and a step's time is linear in them."""

    step_s: float = 0  # a
    experts_s: float = 0  # b
    prompt_token_s: float = 0  # c
    decoder_s: float = 0  # d
    context_token_s: float = 0  # e
    depth_token_s: float = 0  # f
    prompt_step_s: float = 0  # g: such a step runs other kernels
    small_batch_token_s: float = 0  # h
    request_s: float = 0  # outside the steps: the network, the template and the tokenizer
    bend: float = 0.05  # p

    def of_step_s(self, tokens: int, prompt_tokens: int, decoders: float, context_tokens: float, depth: float) -> float:
        return (
            self.step_s
            + self.experts_s * (1 - 1 / (1 + self.bend * (tokens - 1)))
            + self.prompt_token_s * prompt_tokens
            + self.decoder_s * decoders
            + self.context_token_s * context_tokens
            + self.depth_token_s * depth
            + (self.prompt_step_s if prompt_tokens else 0)
            + (self.small_batch_token_s * prompt_tokens if tokens < LARGE_BATCH_TOKENS else 0)
        )

    def scaled(self, prefill: float, decode: float) -> "Cost":
        """That many times slower at reading prompts, and at writing replies."""
        factors = (decode, decode, prefill, decode, decode, prefill, prefill, prefill, prefill, 1)
        return Cost(*(term * factor for term, factor in zip(self, factors, strict=True)))
