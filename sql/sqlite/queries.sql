-- name: relation
-- One relation by name, in any letter case.
SELECT name, type, sql FROM sqlite_master
WHERE type <> 'trigger' AND name = :name COLLATE NOCASE;

-- name: relations
SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view');

-- name: columns
-- A relation's columns, generated ones included, and each one's place in the primary key.
SELECT name, type, pk, "notnull" OR hidden FROM pragma_table_xinfo(:name) WHERE hidden <> 1;

-- name: packable
-- Whether a table is an ordinary one with rowids that `_rowid_` names, in a UTF-8 file.
SELECT (SELECT encoding FROM pragma_encoding) = 'UTF-8' AND rootpage > 0
       AND NOT EXISTS (SELECT 1 FROM pragma_index_info(:name))  -- it has rows if WITHOUT ROWID
       AND NOT EXISTS (SELECT 1 FROM pragma_table_xinfo(:name) WHERE lower(name) = '_rowid_')
FROM sqlite_master WHERE type = 'table' AND name = :name;

-- name: log_triggers
-- The root page of an ordinary table, and how many of a change log's triggers it has.
SELECT rootpage, (SELECT count(*) FROM sqlite_master
                  WHERE type = 'trigger' AND tbl_name = :name AND name GLOB :triggers)
FROM sqlite_master WHERE type = 'table' AND name = :name AND rootpage > 0;

-- name: unique_indexes
SELECT origin FROM pragma_index_list(:name) WHERE "unique";

-- name: plain_number
-- These read {value} as a run would, in the expression that `show --sql` prints. Comparing with a
-- cast converts text only if all of it is a number.
CASE WHEN CAST({value} AS REAL) = {value} AND abs(CAST({value} AS REAL)) < 9e999 THEN CAST({value} AS REAL) END

-- name: number
CASE WHEN CAST({value} AS REAL) = {value} AND abs(CAST({value} AS REAL)) < 9e999 THEN CAST({value} AS REAL)
     WHEN trim({value}) GLOB '????-??-??*' THEN round((julianday(trim({value})) - 2440587.5) * 86400, 3)
     WHEN {value} GLOB '*:??*' THEN round((julianday('1970-01-01 ' || printf('%02d', {value}) || substr({value}, instr({value}, ':'))) - 2440587.5) * 86400, 3)
     WHEN lower(trim({value})) IN ('true', 't') THEN 1.0 WHEN lower(trim({value})) IN ('false', 'f') THEN 0.0 END

-- name: category
CASE WHEN CAST({value} AS NUMERIC) = {value} AND trim({value}) NOT GLOB '0[0-9]*' THEN CAST({value} AS NUMERIC)
     WHEN typeof({value}) = 'text' THEN nullif(trim({value}), '') ELSE {value} END COLLATE BINARY
