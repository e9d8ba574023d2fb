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
