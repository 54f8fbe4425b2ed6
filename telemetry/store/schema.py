"""The store's tables. A released migration is never edited: a change is a new entry."""

_VERSION_1 = """
CREATE TABLE meta (schema_version INTEGER NOT NULL, visitor_salt VARCHAR NOT NULL);
INSERT INTO meta VALUES (0, uuid()::VARCHAR);
CREATE TABLE journals (name VARCHAR, loaded_bytes BIGINT);
CREATE TABLE imports (
    run_id VARCHAR, file VARCHAR, format VARCHAR, bytes BIGINT, sha256 VARCHAR, unfinished_id VARCHAR,
    imported_at TIMESTAMPTZ, read_with JSON);
CREATE TABLE runs (
    run_id VARCHAR NOT NULL, name VARCHAR, source VARCHAR, status VARCHAR, scenario VARCHAR, target VARCHAR,
    protocol VARCHAR, model VARCHAR, simulated BOOLEAN, seed BIGINT, version VARCHAR,
    created_at TIMESTAMPTZ, started_at TIMESTAMPTZ, ended_at TIMESTAMPTZ, settings JSON, tags JSON);
CREATE TABLE requests (
    run_id VARCHAR NOT NULL, request_id VARCHAR NOT NULL, session_id VARCHAR, visitor VARCHAR, kind VARCHAR,
    sent_at TIMESTAMPTZ NOT NULL, wait_ms DOUBLE, connect_ms DOUBLE, ttft_ms DOUBLE, latency_ms DOUBLE,
    tpot_ms DOUBLE, max_gap_ms DOUBLE, prompt_tokens BIGINT, output_tokens BIGINT, tokens_estimated BOOLEAN,
    cached_tokens BIGINT, asked_prompt_tokens BIGINT, asked_output_tokens BIGINT, chunks BIGINT,
    outcome VARCHAR NOT NULL, finish_reason VARCHAR, http_status INTEGER, error VARCHAR, backend VARCHAR,
    attempts VARCHAR, infer_ms DOUBLE, late_ms DOUBLE, doubt_ms DOUBLE, worker VARCHAR, prompt VARCHAR,
    reply VARCHAR);
CREATE TABLE open_requests AS FROM requests LIMIT 0;
CREATE TABLE connections (
    run_id VARCHAR, connection_id VARCHAR, visitor VARCHAR, opened_at TIMESTAMPTZ, closed_at TIMESTAMPTZ,
    close_reason VARCHAR);
CREATE TABLE ticks (
    run_id VARCHAR, worker VARCHAR, ts TIMESTAMPTZ, span_ms DOUBLE, cpu_share DOUBLE, lag_ms DOUBLE,
    output_tokens BIGINT, in_flight BIGINT, kernel_stamps BOOLEAN);
CREATE TABLE blits (run_id VARCHAR, ts TIMESTAMPTZ, session_id VARCHAR, visitor VARCHAR);
CREATE TABLE tool_calls (
    run_id VARCHAR, request_id VARCHAR, ts TIMESTAMPTZ, tool VARCHAR, valid BOOLEAN, problem VARCHAR,
    lead_ms DOUBLE);
CREATE TABLE tasks (
    run_id VARCHAR, session_id VARCHAR, kind VARCHAR, ts TIMESTAMPTZ, completed BOOLEAN, total_ms DOUBLE,
    model_ms DOUBLE, tool_ms DOUBLE, human_ms DOUBLE, turns BIGINT, expected_tool VARCHAR,
    picked_expected BOOLEAN);
CREATE TABLE events (run_id VARCHAR, ts TIMESTAMPTZ, source VARCHAR, code VARCHAR, subject VARCHAR, text VARCHAR);
CREATE TABLE samples (
    run_id VARCHAR, ts TIMESTAMPTZ, replica VARCHAR, healthy BOOLEAN, error VARCHAR, process_started_s DOUBLE,
    running DOUBLE, waiting DOUBLE, kv_used_share DOUBLE, prompt_tokens_total DOUBLE, output_tokens_total DOUBLE,
    prefix_queries_total DOUBLE, prefix_hits_total DOUBLE, preemptions_total DOUBLE, draft_tokens_total DOUBLE,
    accepted_tokens_total DOUBLE, requests_total DOUBLE, memory_available_bytes DOUBLE,
    memory_total_bytes DOUBLE);
CREATE TABLE fpga_samples (
    run_id VARCHAR, ts TIMESTAMPTZ, source VARCHAR, connections BIGINT, active_users BIGINT, queue_depth BIGINT,
    busy_share DOUBLE, slot_fill_share DOUBLE, tokens_per_s DOUBLE, inferences_total BIGINT,
    answered_total BIGINT, enters_total BIGINT, blits_total BIGINT, tokens_total BIGINT, lifetime_p95_ms DOUBLE,
    visitors_30m BIGINT, uptime_s DOUBLE, model VARCHAR, frame JSON);
CREATE TABLE fpga_rollups (
    run_id VARCHAR, ts TIMESTAMPTZ, window_s DOUBLE, requests BIGINT, tokens BIGINT, enters BIGINT, blits BIGINT,
    lat_p50 DOUBLE, lat_p95 DOUBLE, lat_p99 DOUBLE, lat_n BIGINT, peak_concurrent BIGINT, visitors_30m BIGINT,
    connections BIGINT);
CREATE TABLE results (run_id VARCHAR, ts TIMESTAMPTZ, kind VARCHAR, figures JSON);
"""

# Where a row was read from gets columns of its own. It had been a prefix in `worker`, or a program's name.
_VERSION_2 = """
ALTER TABLE samples ADD COLUMN other_signals MAP(VARCHAR, DOUBLE);
ALTER TABLE open_requests ADD COLUMN log_role VARCHAR;
ALTER TABLE open_requests ADD COLUMN log_key VARCHAR;
ALTER TABLE requests ADD COLUMN log_role VARCHAR;
ALTER TABLE requests ADD COLUMN log_key VARCHAR;
ALTER TABLE events ADD COLUMN log_role VARCHAR;
ALTER TABLE imports ADD COLUMN log_role VARCHAR;
UPDATE requests SET log_role = 'proxy_access', log_key = worker[7:], worker = NULL WHERE starts_with(worker, 'nginx ');
UPDATE events SET log_role = CASE
    WHEN source = 'nginx' AND code IN ('other_request', 'metrics_via_proxy') THEN 'proxy_access'
    WHEN source = 'nginx' THEN 'proxy_errors'
    WHEN source != 'tidegauge' THEN 'events' END;
UPDATE imports SET log_role = CASE
    WHEN format = 'nginx access log' THEN 'proxy_access'
    WHEN format = 'nginx error log' THEN 'proxy_errors'
    WHEN format = 'FPGA server log' THEN 'server'
    WHEN starts_with(format, 'request table') THEN 'request_table'
    WHEN format != 'empty file' THEN 'events' END;
"""

# What a proxy's log says of a reply, whether a client gave up, and other clients' requests during a run of ours.
_VERSION_3 = """
ALTER TABLE requests ADD COLUMN header_ms DOUBLE;
ALTER TABLE requests ADD COLUMN request_bytes BIGINT;
ALTER TABLE requests ADD COLUMN body_bytes BIGINT;
ALTER TABLE requests ADD COLUMN unanswered BOOLEAN;
ALTER TABLE open_requests ADD COLUMN header_ms DOUBLE;
ALTER TABLE open_requests ADD COLUMN request_bytes BIGINT;
ALTER TABLE open_requests ADD COLUMN body_bytes BIGINT;
ALTER TABLE open_requests ADD COLUMN unanswered BOOLEAN;
CREATE TABLE other_requests AS FROM requests LIMIT 0;
"""

# How a request was sent, and which prompts share a prefix.
_VERSION_4 = "".join(
    f"ALTER TABLE {table} ADD COLUMN {column};"
    for table in ("requests", "open_requests", "other_requests")
    for column in ("api VARCHAR", "streamed BOOLEAN", "model VARCHAR", "forced_length BOOLEAN", "prefix_hashes VARCHAR")
)

# GPUs, readings that come less often than each second, and where a replica's time went. An import had also kept the
# password in its --target.
_VERSION_5 = """
CREATE TABLE gpu_samples (
    run_id VARCHAR, ts TIMESTAMPTZ, host VARCHAR, gpu INTEGER, name VARCHAR, clock_mhz DOUBLE, power_w DOUBLE,
    temperature_c DOUBLE, busy_share DOUBLE, throttle_reasons BIGINT, memory_used_bytes DOUBLE,
    memory_total_bytes DOUBLE, span_s DOUBLE, energy_j DOUBLE);
CREATE TABLE gpu_processes (
    run_id VARCHAR, ts TIMESTAMPTZ, host VARCHAR, gpu INTEGER, pid BIGINT, name VARCHAR, memory_bytes DOUBLE);
ALTER TABLE samples ADD COLUMN queue_s_total DOUBLE;
ALTER TABLE samples ADD COLUMN prefill_s_total DOUBLE;
ALTER TABLE samples ADD COLUMN decode_s_total DOUBLE;
ALTER TABLE samples ADD COLUMN finished_total DOUBLE;
ALTER TABLE samples ADD COLUMN interval_s DOUBLE;
ALTER TABLE samples ADD COLUMN log_role VARCHAR;
ALTER TABLE imports ADD COLUMN reader INTEGER;
UPDATE runs SET target = regexp_replace(target, '^([^/]*//)?[^/]*@', '\\1') WHERE contains(target, '@');
"""

# Who sent a request, what people call them, and what the server said of itself.
_VERSION_6 = (
    "".join(
        f"ALTER TABLE {table} ADD COLUMN {column} VARCHAR;"
        for table in ("requests", "open_requests", "other_requests")
        for column in ("client", "client_request_id")
    )
    + "ALTER TABLE runs ADD COLUMN server JSON; CREATE TABLE client_names (client VARCHAR, name VARCHAR);"
)

# How coarsely a busy worker timed a reply's gaps.
_VERSION_7 = "".join(
    f"ALTER TABLE {table} ADD COLUMN gap_doubt_ms DOUBLE;" for table in ("requests", "open_requests", "other_requests")
)

# The salt leaves the store, results get a version, and other clients' requests that were kept as events join the rest.
# Those have no outcome. A reply's end may be in doubt. `migration.py` has the part of this step that SQL cannot do.
_VERSION_8 = """
ALTER TABLE requests ADD COLUMN end_doubt_ms DOUBLE;
ALTER TABLE open_requests ADD COLUMN end_doubt_ms DOUBLE;
ALTER TABLE other_requests ADD COLUMN end_doubt_ms DOUBLE;
ALTER TABLE results ADD COLUMN version INTEGER;
CREATE OR REPLACE TABLE meta AS SELECT schema_version FROM meta;
CREATE OR REPLACE TABLE imports AS SELECT * EXCLUDE (reader), if(reader = 2, 'unsalted', NULL) AS salt_id,
    regexp_matches(format, '(nginx|Caddy|Traefik) access log') AS hides_dead_streams FROM imports;
INSERT INTO other_requests (run_id, request_id, kind, sent_at, backend, log_role, log_key)
    SELECT run_id, text, 'request', ts, subject, 'proxy_access', nullif(regexp_extract(text, '^([0-9a-f]{16})-', 1), '')
    FROM events e WHERE code = 'other_request'
        AND NOT EXISTS (FROM other_requests o WHERE o.run_id = e.run_id AND o.request_id = e.text);
DELETE FROM events WHERE code = 'other_request';
"""

# The tables stay as they are, and the file is written anew. DuckDB leaves what was deleted in its free blocks.
_VERSION_9 = ""

# What replies said.
_VERSION_10 = "".join(
    f"ALTER TABLE {table} ADD COLUMN {column};"
    for table in ("requests", "open_requests", "other_requests")
    for column in (
        "checked BOOLEAN",
        "flaw VARCHAR",
        "answered_by VARCHAR",
        "queue_ms DOUBLE",
        "prefill_ms DOUBLE",
        "changed_in VARCHAR",
    )
) + (
    """
ALTER TABLE tool_calls ADD COLUMN arguments VARCHAR;
CREATE TABLE probes (
    run_id VARCHAR, ts TIMESTAMPTZ, request_id VARCHAR, skill VARCHAR, question VARCHAR, outcome VARCHAR,
    latency_ms DOUBLE, replica VARCHAR, model VARCHAR, is_canary BOOLEAN,
    is_loaded BOOLEAN, is_warm BOOLEAN, is_twin BOOLEAN,
    is_thinking BOOLEAN, is_right BOOLEAN, flaw VARCHAR, is_alarming BOOLEAN, expected VARCHAR, reply VARCHAR);
"""
)

# More of what a server says of each reply.
_VERSION_11 = "".join(
    f"ALTER TABLE {table} ADD COLUMN {column};"
    for table in ("requests", "open_requests", "other_requests")
    for column in ("load_ms DOUBLE", "decode_ms DOUBLE", "draft_tokens BIGINT", "accepted_tokens BIGINT")
)

MIGRATIONS = [
    _VERSION_1, _VERSION_2, _VERSION_3, _VERSION_4, _VERSION_5, _VERSION_6, _VERSION_7, _VERSION_8, _VERSION_9,
    _VERSION_10, _VERSION_11,
]  # fmt: skip

# The column that places each table's rows on the timeline.
TIME_COLUMNS = {
    "requests": "sent_at",
    "open_requests": "sent_at",
    "other_requests": "sent_at",
    "connections": "opened_at",
    **dict.fromkeys(("ticks", "blits", "tool_calls", "tasks", "probes", "events"), "ts"),
    **dict.fromkeys(("samples", "gpu_samples", "gpu_processes", "fpga_samples", "fpga_rollups"), "ts"),
}
# Each has a `run_id`.
RUN_TABLES = ("runs", *TIME_COLUMNS, "results", "imports")
