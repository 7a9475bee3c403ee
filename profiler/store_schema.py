"""The store's SQLite tables. Running `SCHEMA` makes a store, or adds the tables that an older one lacks."""

APPLICATION_ID = int.from_bytes(b"cdmp")
FORMAT_VERSION = 4
OLDEST_FORMAT = 3  # It has no whole-model times.

SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS devices (name TEXT PRIMARY KEY, spec TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS measurements (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    runtime TEXT NOT NULL,
    library TEXT NOT NULL,
    shape TEXT NOT NULL,
    dtype TEXT NOT NULL,
    operation TEXT NOT NULL,
    layout TEXT NOT NULL,
    latency_us REAL NOT NULL CHECK (latency_us > 0)
);
CREATE TABLE IF NOT EXISTS workloads (id INTEGER PRIMARY KEY, definition BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS schedules (
    id INTEGER PRIMARY KEY,
    source TEXT NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    format TEXT NOT NULL,
    workload INTEGER NOT NULL REFERENCES workloads,
    schedule BLOB NOT NULL,
    latency_us REAL NOT NULL CHECK (latency_us > 0),
    repeats_us BLOB NOT NULL
);
CREATE TABLE IF NOT EXISTS hosts (id INTEGER PRIMARY KEY, identity TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS trials (
    id INTEGER PRIMARY KEY,
    series INTEGER NOT NULL,
    device TEXT NOT NULL REFERENCES devices,
    host INTEGER NOT NULL REFERENCES hosts,
    workload INTEGER NOT NULL REFERENCES workloads,
    schedule BLOB NOT NULL,
    repeats_us BLOB NOT NULL,
    runtime TEXT NOT NULL,
    provider TEXT NOT NULL,
    threads INTEGER NOT NULL,
    tf32 INTEGER NOT NULL,
    task TEXT NOT NULL,
    description TEXT NOT NULL,
    status TEXT NOT NULL,
    error TEXT NOT NULL,
    latency_us REAL CHECK (latency_us > 0),
    degree INTEGER NOT NULL,
    contention REAL,
    confirmed INTEGER NOT NULL,
    measured_at TEXT NOT NULL,
    CHECK ((status = 'ok') = (latency_us IS NOT NULL))
);
CREATE INDEX IF NOT EXISTS trials_of_series ON trials (series);
CREATE TABLE IF NOT EXISTS graphs (digest TEXT PRIMARY KEY, network BLOB NOT NULL);
CREATE TABLE IF NOT EXISTS model_times (
    id INTEGER PRIMARY KEY,
    device TEXT NOT NULL REFERENCES devices,
    runtime TEXT NOT NULL,
    model TEXT NOT NULL,
    graph TEXT NOT NULL REFERENCES graphs,
    settings TEXT NOT NULL,
    latency_us REAL NOT NULL CHECK (latency_us > 0),
    source TEXT NOT NULL,
    family TEXT NOT NULL,
    engine TEXT NOT NULL,
    includes_transfer INTEGER NOT NULL
);
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
