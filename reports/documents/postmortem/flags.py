"""What each model server calls a setting, and a remedy as it was tried."""

from collections.abc import Sequence
from enum import StrEnum

from reports.analysis.diagnosis.context import LLAMA_CPP, SGLANG, VLLM
from reports.analysis.diagnosis.remedies import Trial
from reports.words import count, listed, span


class Option(StrEnum):
    """A setting of a model server. One that a replay can try has the name of the replay's setting as its value."""

    SEATS = "max_seqs"
    PIECE = "long_prefill_tokens"
    STEP = "token_budget"
    CONTEXT = "context"
    MEMORY = "memory"


_NAMES = {VLLM: "vLLM", LLAMA_CPP: "llama.cpp", SGLANG: "SGLang"}
_FLAGS = {
    Option.SEATS: ("--max-num-seqs", "--parallel", "--max-running-requests"),
    Option.PIECE: ("--long-prefill-token-threshold", "--batch-size", "--chunked-prefill-size"),
    Option.STEP: ("--max-num-batched-tokens", "--batch-size", "--chunked-prefill-size"),
    Option.CONTEXT: ("--max-model-len", "--ctx-size", "--context-length"),
    Option.MEMORY: ("--gpu-memory-utilization", "--ctx-size", "--mem-fraction-static"),
}


def flag(option: Option, program: str | None) -> str:
    """The flag for that option. If the server is not known, every server's flag is given."""
    flags = dict(zip(_NAMES, _FLAGS[option], strict=True))
    others = ", ".join(f"{_NAMES[other]}'s {flags[other]}" for other in (LLAMA_CPP, SGLANG))
    return flags[program] if program else f"{flags[VLLM]} ({others})"


def tried(trials: Sequence[Trial], program: str | None) -> list[str]:
    def setting(trial: Trial) -> str:
        if trial.key == "replicas":
            return count(trial.value, "replica")
        whose = "" if program else "vLLM's "
        return f"{whose}{flag(Option(trial.key), program or VLLM)} {trial.value}"

    sentences = [
        f"Predicted by replay: with {setting(trial)}, the others would have {'waited' if trial.is_wait else 'taken'} "
        f"about {span(trial.predicted_s)}, not {span(trial.seen_s)}."
        for trial in trials
        if trial.helps
    ]
    if useless := [setting(trial) for trial in trials if not trial.helps]:
        sentences.append(f"In a replay, {listed(useless)} helped little.")
    return sentences
