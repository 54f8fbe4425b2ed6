"""What each model server calls a setting, and a remedy as it was tried."""

from collections.abc import Sequence
from enum import StrEnum

from reports.analysis.diagnosis.context import LLAMA_CPP, SGLANG, VLLM
from reports.analysis.diagnosis.remedies import Trial
from reports.words import count, listed, span


class Knob(StrEnum):
    """Those that a replay can try have the keys of its settings."""

    SEATS = "max_seqs"
    PIECE = "long_prefill_tokens"
    STEP = "token_budget"
    CONTEXT = "context"
    MEMORY = "memory"


_NAMES = {VLLM: "vLLM", LLAMA_CPP: "llama.cpp", SGLANG: "SGLang"}
_FLAGS = {
    Knob.SEATS: ("--max-num-seqs", "--parallel", "--max-running-requests"),
    Knob.PIECE: ("--long-prefill-token-threshold", "--batch-size", "--chunked-prefill-size"),
    Knob.STEP: ("--max-num-batched-tokens", "--batch-size", "--chunked-prefill-size"),
    Knob.CONTEXT: ("--max-model-len", "--ctx-size", "--context-length"),
    Knob.MEMORY: ("--gpu-memory-utilization", "--ctx-size", "--mem-fraction-static"),
}


def flag(knob: Knob, program: str | None) -> str:
    """For a server that is not known, each one's."""
    flags = dict(zip(_NAMES, _FLAGS[knob], strict=True))
    others = ", ".join(f"{_NAMES[other]}'s {flags[other]}" for other in (LLAMA_CPP, SGLANG))
    return flags[program] if program else f"{flags[VLLM]} ({others})"


def tried(trials: Sequence[Trial], program: str | None) -> list[str]:
    def setting(trial: Trial) -> str:
        if trial.key == "replicas":
            return count(trial.value, "replica")
        whose = "" if program else "vLLM's "
        return f"{whose}{flag(Knob(trial.key), program or VLLM)} {trial.value}"

    sentences = [
        f"Predicted by replay: with {setting(trial)}, the others would have {'waited' if trial.is_wait else 'taken'} "
        f"about {span(trial.predicted_s)}, not {span(trial.seen_s)}."
        for trial in trials
        if trial.helps
    ]
    useless = [setting(trial) for trial in trials if not trial.helps]
    return sentences + [f"In a replay, {listed(useless)} helped little."] * bool(useless)
