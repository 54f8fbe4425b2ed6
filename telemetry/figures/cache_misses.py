"""Why the prefix cache missed. Each turn of a session could have found that session's last prompt there.

- The hashes show how much of that prompt it repeats. If most of the loss lies past that point, the prompt changed.
- Otherwise the turn went to another replica; or enough other work came between to evict it; or the server just missed.
"""

import msgspec

from telemetry.figures.clients import named
from telemetry.figures.scope import Scope
from telemetry.results import CacheMiss, MissReason
from telemetry.sql import is_one_of, quote
from telemetry.store.db import Db
from telemetry.wire.prefixes import BLOCK_ENDS, HASH_CHARS

_MOST_LISTED = 200
# A loss must exceed both of these to be a miss. Less is lost anyway, to whole blocks and to the chat template.
_LEAST_TOKENS = 64
_LEAST_SHARE = 0.05
_UNCACHED_PACE_SHARE = 0.5  # later turns were uncached if a token took at least this share of a first turn's time
_SURELY_KEPT_SHARE = 0.25  # of a cache's size: so little other work evicts nothing
_SUMS = """count(*) AS requests, sum(tokens)::BIGINT AS tokens, sum(lost_ms) AS lost_ms, mode(changed_in) AS changed_in,
    median(changed_at_token)::BIGINT AS changed_at_token, bool_and(prompts_compared) AS prompts_compared"""


def cache_misses(db: Db, scope: Scope) -> list[CacheMiss]:
    if not _can_tell(db, scope):
        return []
    return db.structs(
        CacheMiss,
        f"""SELECT client, reason, {_SUMS} FROM {_misses(db, scope)} GROUP BY client, reason
            ORDER BY tokens DESC, client, reason LIMIT {_MOST_LISTED}""",
    )


def misses_among(db: Db, scope: Scope, request_ids: list[str]) -> dict[str, CacheMiss]:
    if not _can_tell(db, scope):
        return {}
    rows = db.rows(
        f"""SELECT request_id, client, reason, {_SUMS} FROM {_misses(db, scope)}
            WHERE {is_one_of("request_id", request_ids)} GROUP BY ALL"""
    )
    return {row.pop("request_id"): msgspec.convert(row, CacheMiss) for row in rows}


def _can_tell(db: Db, scope: Scope) -> bool:
    return db.exists(
        f"FROM {scope.requests} WHERE session_id NOT NULL AND (cached_tokens NOT NULL OR prefix_hashes NOT NULL)"
    )


def _turns(db: Db, scope: Scope) -> str:
    """SQL for each turn, beside the turn before it in its session.

    Some servers leave out a count of 0 cached tokens, so a missing count is 0 if others like it have one. Other servers
    always say 0, which is believed only if later turns were read about as slowly as first ones.
    """
    counting = f"""SELECT run_id, model, api, max(cached_tokens) > 0 OR median(token_ms) FILTER (turn > 1)
            >= {_UNCACHED_PACE_SHARE} * median(token_ms) FILTER (turn = 1) AS is_believed
        FROM (SELECT run_id, model, api, cached_tokens, coalesce(prefill_ms, ttft_ms) / prompt_tokens AS token_ms,
                row_number() OVER (PARTITION BY run_id, session_id, model ORDER BY sent_at) AS turn
            FROM {scope.requests} WHERE outcome = 'ok' AND prompt_tokens > 0) GROUP BY ALL"""
    believed = f"""(SELECT r.* REPLACE (if(is_believed, cached_tokens, NULL) AS cached_tokens) FROM {scope.requests} r
        JOIN ({counting}) c ON (r.run_id, r.model, r.api) IS NOT DISTINCT FROM (c.run_id, c.model, c.api))"""
    served = f"""SELECT run_id, request_id, session_id, model, backend, sent_at, prompt_tokens, prefix_hashes,
            changed_in, {named(db, "coalesce(client, visitor)")} AS client,
            coalesce(prefill_ms, ttft_ms) AS read_ms,
            coalesce(cached_tokens, 0 * max(cached_tokens) OVER (PARTITION BY run_id, model, api, streamed)) AS cached,
            sum(prompt_tokens - coalesce(cached_tokens, 0) + coalesce(output_tokens, 0))
                OVER (PARTITION BY run_id, model, backend ORDER BY sent_at, request_id) AS written,
            prompt_tokens - coalesce(cached_tokens, 0) + coalesce(output_tokens, 0) AS own_written
        FROM {believed} WHERE outcome = 'ok' AND prompt_tokens > 0"""
    return f"""(SELECT *, least(prompt_tokens, lag(prompt_tokens) OVER w) AS expected,
            prompt_tokens >= lag(prompt_tokens) OVER w AS has_grown, lag(prefix_hashes) OVER w AS last_hashes,
            coalesce(backend != lag(backend) OVER w, false) AS has_moved,
            written - own_written - lag(written) OVER w AS others_between
        FROM ({served}) WHERE session_id NOT NULL
        WINDOW w AS (PARTITION BY run_id, session_id, model ORDER BY sent_at, request_id)
        QUALIFY expected NOT NULL AND (has_grown OR changed_in NOT NULL))"""


def _misses(db: Db, scope: Scope) -> str:
    """SQL for the turns that missed, with the reason for each. Three counts of tokens decide it.

    `expected` is what the session's last prompt could have left in the cache. `kept` is how much of that this prompt
    repeats, by the hashes. `found` is what the server says was cached, or else `kept`.
    """

    def block(hashes: str) -> str:
        return f"{hashes}[n * {HASH_CHARS} + 1 : (n + 1) * {HASH_CHARS}]"

    def size_bytes(blocks: str) -> str:
        return f"{[0, *BLOCK_ENDS]}[{blocks} + 1]"

    shared = f"""list_position([{block("prefix_hashes")} != {block("last_hashes")}
        FOR n IN range(length(last_hashes) // {HASH_CHARS})], true) - 1"""
    kept = f"""if(starts_with(prefix_hashes, last_hashes) IS DISTINCT FROM false, expected, least(expected,
        prompt_tokens * {size_bytes(shared)} / greatest(1, {size_bytes(f"length(prefix_hashes) // {HASH_CHARS}")})))"""
    facts = """SELECT run_id, try_cast(server->>'$."cache.block_size"' AS INT) AS block_tokens,
        block_tokens * try_cast(server->>'$."cache.num_gpu_blocks"' AS BIGINT) AS kv_tokens FROM runs"""
    judged = f"""SELECT * EXCLUDE (prefix_hashes, last_hashes), prefix_hashes NOT NULL AS prompts_compared,
            ({kept})::BIGINT AS kept, coalesce(cached, kept) AS found, expected - found AS tokens,
            tokens > greatest({_LEAST_TOKENS}, block_tokens, {_LEAST_SHARE} * expected) AS is_miss,
            expected - kept >= kept - found AND kept < expected AS has_changed,
            read_ms / greatest(1, prompt_tokens - found) AS token_ms
        FROM {_turns(db, scope)} LEFT JOIN ({facts}) USING (run_id)"""
    # What other turns outlasted shows how much the cache holds. One that misses with nothing between holds nothing.
    caches = """SELECT run_id, model, quantile_cont(others_between, 0.9) FILTER (NOT is_miss) / 2 AS outlasted,
            avg(is_miss::INT) FILTER (others_between = 0) > 0.5 AS is_off FROM judged
        WHERE NOT has_moved AND NOT has_changed GROUP BY ALL"""
    was_safe = f"is_off OR others_between <= greatest(0, outlasted, {_SURELY_KEPT_SHARE} * kv_tokens)"
    return f"""(WITH judged AS MATERIALIZED ({judged})
        SELECT request_id, client, tokens, prompts_compared, if(has_changed, changed_in, NULL) AS changed_in,
            if(has_changed, kept, NULL) AS changed_at_token,
            -- A first token's time may hold a wait as well, so no request counts for more than the usual rate.
            tokens * least(token_ms, median(token_ms) OVER (PARTITION BY j.model)) AS lost_ms,
            CASE WHEN has_changed THEN {quote(MissReason.PROMPT_CHANGED)}
                WHEN has_moved THEN {quote(MissReason.OTHER_REPLICA)}
                WHEN {was_safe} THEN {quote(MissReason.SERVER_MISS)} ELSE {quote(MissReason.EVICTED)} END AS reason
        FROM judged j LEFT JOIN ({caches}) c ON j.run_id = c.run_id AND j.model IS NOT DISTINCT FROM c.model
        WHERE is_miss)"""
