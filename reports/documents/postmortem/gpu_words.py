"""Findings about a GPU."""

from reports.analysis.diagnosis.checks.gpu_clock import HeldBy, LowClock
from reports.analysis.diagnosis.neighbour import Neighbour
from reports.charts.panels import Panel
from reports.documents.postmortem.wording import Wording, WordingContext, words_for
from reports.words import number, percent

_UNPLUG = (
    "If it is a GB10 whose clock nobody capped, shut it down and unplug its power supply from the mains for a few "
    "minutes; 'nvidia-smi -lgc' does not help. If it then stays capped near 30 W, ask the maker to replace it."
)
_HELD = {
    HeldBy.HEAT: (" by heat", "Give it more air, clean its fans, or cap its clock a little with 'nvidia-smi -lgc'."),
    HeldBy.POWER: (" by a limit on power", "Check its power supply, and its limit with 'nvidia-smi -q -d POWER'."),
    HeldBy.SETTING: (" by a setting", "Unless that was meant, lift it with 'nvidia-smi -rgc' and 'nvidia-smi -rac'."),
    HeldBy.NO_FLAG: (" with no reason flagged", "Lift any lock with 'nvidia-smi -rgc', or switch the host off and on."),
    HeldBy.UNKNOWN: ("", "Read the reason with 'nvidia-smi -q -d PERFORMANCE' while it is slow."),
}


@words_for.register
def _low_clock(facts: LowClock, context: WordingContext) -> Wording:
    how, remedy = _HELD[facts.held_by]
    held = f"GPU {facts.gpu} of {facts.host} was held at {number(facts.clock_mhz)} MHz{how}"
    observed = f"It was {percent(facts.busy_share)} busy at {number(facts.clock_mhz)} MHz"
    observed += f", against its usual {number(facts.usual_clock_mhz)}." if facts.usual_clock_mhz else "."
    observed += f" It drew {number(facts.power_w)} W." if facts.power_w else ""
    observed += f" It reached {number(facts.temperature_c)} °C." if facts.temperature_c else ""
    inferred = "Everything on that GPU ran slower."
    if facts.may_be_gb10 and facts.held_by in (HeldBy.NO_FLAG, HeldBy.UNKNOWN):
        inferred += " A healthy GB10 runs near 2,400 MHz, and its owners report that it can stick near 800 like this."
        remedy = _UNPLUG
    return Wording(
        title=f"{held} for {context.lasting}",
        reason=held,
        observed=observed,
        inferred=inferred,
        remedy=remedy,
        panel=Panel.GPU_CLOCK,
    )


@words_for.register
def _neighbour(facts: Neighbour, context: WordingContext) -> Wording:
    who = f"pid {facts.pid}" + (f", {facts.name}" if facts.name else "")
    observed = f"The server was slower at the same load, while another process ({who}) was on its GPU"
    observed += f" from {context.clock(facts.came_s)}" if facts.came_s else ""
    observed += f" until {context.clock(facts.left_s)}" if facts.left_s else ""
    observed += f", with {number(facts.memory_bytes / 2**30)} GiB." if facts.memory_bytes else "."
    if facts.power_w_before and facts.power_w_during:
        observed += f" Power went from {number(facts.power_w_before)} to {number(facts.power_w_during)} W."
    return Wording(
        title=f"another process ({who}) used the GPU{f' of {context.subject}' if context.subject else ''}",
        observed=observed,
        inferred="Processes take turns on a GPU, so the server had only a part of it.",
        remedy="Find who started that process, and move its work to another GPU or to a quiet hour.",
        panel=Panel.GPU_POWER,
    )
