-- name: relation
-- One relation by name, in any letter case.
SELECT name, type, sql FROM sqlite_master
WHERE type <> 'trigger' AND name = :name COLLATE NOCASE;

-- name: relations
SELECT name, type FROM sqlite_master WHERE type IN ('table', 'view');

-- name: columns
-- A relation's columns, generated ones included, and each one's place in the primary key.
SELECT name, type, pk, "notnull" OR hidden FROM pragma_table_xinfo(:name) WHERE hidden <> 1;
