"""Fits the model to stored runs. Each may have been served under other settings, and they share one cost."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import msgspec

from perfmodel.evidence import Episode
from perfmodel.fit import FEWEST_EPISODES, Fit, fit
from perfmodel.settings import DEFAULTS, Server, Settings
from reports.analysis.grid import stored_grid
from reports.analysis.prediction.cell_evidence import cell_episodes
from reports.analysis.prediction.request_evidence import Requests, read_requests, request_episodes
from reports.analysis.prediction.run_settings import Basis, Known, known_settings
from telemetry.errors import BadInput, CannotMeasure
from telemetry.figures.generator import generator_figures
from telemetry.figures.scope import Scope
from telemetry.records import Run, RunSource, ServerProtocol
from telemetry.store.db import Db

FEWEST_REQUESTS = 15
_FEWEST_REPLY_TOKENS = 4  # at least one reply must be this long to show the cost of decoding
_USUAL_MAX_SEQS = (1, 2, 4, 8, 12, 16, 32)
_MIXED_SERVERS = "--fit: these runs are of different kinds of server. Fit on runs of one."
_USUAL_TOKEN_BUDGETS = (512, 1024, 2048, 4096, 8192, 16384)
_REPEATS_OF_A_CELL = 3  # llama-benchy's default. Its tables do not say


@dataclass
class Fitted:
    runs: Sequence[Run]
    model: str | None
    fit: Fit
    bases: dict[str, Basis]  # of each of its settings
    requests: int  # whose times it was fitted to
    output_tokens: int  # their mean
    limited_runs: list[Run]  # whose generator was the limit


@dataclass
class _Source:
    """What one run, or all of them together, gives a fit."""

    episodes: list[Episode]
    known: dict[str, Known]
    guesses: dict[str, Sequence[object]]
    requests: int

    @property
    def is_enough(self) -> bool:
        return self.requests >= FEWEST_REQUESTS and len(self.episodes) >= FEWEST_EPISODES


def fit_runs(
    db: Db, runs: Sequence[Run], model: str | None, was: Mapping[str, object], progress: Callable[[str], None]
) -> Fitted:
    """The settings to predict from are the last run's, and an earlier one's where the last does not show them."""
    model = _one_model(db, runs, model)
    sources = [_source(db, run, model, was) for run in runs]
    episodes = [episode for source in sources for episode in source.episodes]
    whole = _Source(episodes, {}, {}, sum(source.requests for source in sources))
    if not whole.is_enough:
        raise CannotMeasure(
            f"Too little data to fit: {whole.requests} answered requests with token counts, in {len(episodes)} "
            f"separate tests. A fit needs {FEWEST_REQUESTS}, in {FEWEST_EPISODES}. "
            "Measure with 'tidegauge grid --target URL --profile fit'."
        )
    lengths = [ask.output_tokens for episode in episodes for reading in episode.readings for ask in reading.asks]
    if max(lengths) < _FEWEST_REPLY_TOKENS:
        raise CannotMeasure("Those replies are too short to show how fast the server writes. Add a --fit with longer.")
    for source in sources:
        whole.known |= source.known
    if len({source.known["server"].value for source in sources if "server" in source.known}) > 1:
        raise BadInput(_MIXED_SERVERS)
    # Imported grids are often one measurement, a file at a time.
    if len(runs) == 1 or all(run.source is RunSource.GRID and not run.server for run in runs):
        guesses = {name: values for source in sources for name, values in source.guesses.items()}
        found = _fit_and_infer(whole, guesses, progress)
    else:
        found = _fit_with_own_settings(sources, whole, progress)
    bases = {
        name: whole.known[name].basis if name in whole.known else Basis.ASSUMED for name in Settings.__struct_fields__
    }
    limited = [run for run in runs if generator_figures(db, Scope.of(run)).limited]
    return Fitted(runs, model, found, bases, whole.requests, round(statistics.fmean(lengths)), limited)


def _fit_and_infer(source: _Source, guesses: Mapping[str, Sequence[object]], progress: Callable[[str], None]) -> Fit:
    found = fit(source.episodes, _settings(source.known), guesses, progress)
    inferred = {name: getattr(found.settings, name) for name in found.inferred}
    if inferred.get("max_seqs", 0) > found.reach.running:  # it is only known to be higher than those that were tried
        del inferred["max_seqs"]
    source.known |= {name: Known(value, Basis.INFERRED) for name, value in inferred.items()}
    return found


def _fit_with_own_settings(sources: Sequence[_Source], whole: _Source, progress: Callable[[str], None]) -> Fit:
    """Infers each run's settings from that run alone, and then fits one cost to all of their episodes."""
    for source in sources:
        if source.is_enough and source.guesses:
            source.known = {name: own for name, own in whole.known.items() if name == "server"} | source.known
            _fit_and_infer(source, source.guesses, progress)
        whole.known |= source.known
    for source in sources:
        # A limit that a run never reached is at least what it did reach, whatever another run's was.
        shared = {name: known for name, known in whole.known.items() if name not in ("max_seqs", "replicas")}
        own = _settings(shared | source.known)
        for episode in source.episodes:
            episode.settings = own
    return fit(whole.episodes, _settings(whole.known), {}, progress)


def _settings(known: Mapping[str, Known]) -> Settings:
    server = Server(str(known["server"].value)) if "server" in known else Server.VLLM
    return msgspec.structs.replace(DEFAULTS[server], **{name: own.value for name, own in known.items()})


def _one_model(db: Db, runs: Sequence[Run], model: str | None) -> str | None:
    for run in runs:
        if run.is_predicted:
            raise BadInput(f"--fit: {run.title} is itself a prediction. Name a run that was measured.")
    if len({run.protocol is ServerProtocol.FPGA for run in runs}) > 1:
        raise BadInput(_MIXED_SERVERS)
    scope = Scope(tuple(run_id for run in runs for run_id in run.run_ids))
    asked = db.tuples(f"SELECT DISTINCT model FROM {scope.requests} WHERE outcome = 'ok' AND output_tokens > 0")
    models = sorted({name for (name,) in asked if name} or {run.model for run in runs if run.model})
    if model is None and len(models) > 1:
        raise BadInput(f"--fit: these runs have several models ({', '.join(models[:5])}). Choose one with --model.")
    if model and models and model not in models:
        raise BadInput(f"--model: these runs did not measure '{model}', but {', '.join(models[:5])}.")
    return model or next(iter(models), None)


def _source(db: Db, run: Run, model: str | None, was: Mapping[str, object]) -> _Source:
    scope = Scope.of(run)
    if db.exists(f"FROM {scope.requests} WHERE model IS NOT NULL"):
        scope = replace(scope, model=model)
    requests = read_requests(db, scope, run.protocol is ServerProtocol.FPGA)
    is_cache_counted = len(requests.sent_s) > 0 and not math.isnan(requests.cached_tokens.sum())
    stored = known_settings(db, run, requests)
    known = stored | {name: Known(value, Basis.GIVEN) for name, value in was.items()}
    if requests.replicas:
        known["replicas"] = stored["replicas"]
    if run.source is RunSource.GRID and not len(requests.sent_s):
        episodes = cell_episodes(stored_grid(db, run))
        count = _REPEATS_OF_A_CELL * sum(len(episode.sessions) for episode in episodes)
    else:
        episodes = request_episodes(db, requests)
        count = len({id(ask) for episode in episodes for reading in episode.readings for ask in reading.asks})
    guesses = _guesses(_settings(known), requests, episodes, is_cache_counted)
    return _Source(episodes, known, {name: values for name, values in guesses.items() if name not in known}, count)


def _guesses(
    usual: Settings, requests: Requests, episodes: Sequence[Episode], is_cache_counted: bool
) -> dict[str, Sequence[object]]:
    """For each setting that the timings could reveal, the values that the fit is to try."""
    if usual.server is Server.FPGA:
        return {}
    guesses: dict[str, Sequence[object]] = {}
    # Some of a full server's slots hold requests that are not decoding yet.
    if most := math.ceil(requests.most_decoding() / (1 if requests.replicas else usual.replicas)):
        guesses["max_seqs"] = [most, most + 1]
    elif not len(requests.sent_s):
        most = max((len(episode.sessions) for episode in episodes), default=0)
        guesses["max_seqs"] = [limit for limit in _USUAL_MAX_SEQS if limit < most]
    asks = (ask for episode in episodes for session in episode.sessions for ask in session.asks)
    if not is_cache_counted and any(ask.cached_tokens for ask in asks):
        guesses["prefix_cache"] = [False]
    guesses["token_budget"] = [budget for budget in _USUAL_TOKEN_BUDGETS if budget != usual.token_budget]
    return guesses
