-- name: session
-- Settings for every connection. Scans start at the first page and use one process, so that an
-- unchanged table is read in one order. Text for floats and dates is exact and the same anywhere.
SELECT set_config(name, value, false)
FROM (VALUES ('client_encoding', 'UTF8'), ('jit', 'off'), ('synchronize_seqscans', 'off'),
             ('extra_float_digits', '1'), ('standard_conforming_strings', 'on')) AS s(name, value);

-- name: relation
-- One relation by exact name. These queries read the catalogs directly: unlike a lookup by name,
-- that sees what was committed while this transaction waited for a lock.
SELECT c.oid, n.nspname, c.relkind,
       c.relkind = 'r' AND NOT c.relhassubclass AND NOT c.relrowsecurity
           AND has_table_privilege(c.oid, 'SELECT') AS has_ranges,
       greatest(c.reltuples, 0)::bigint
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relname = %(name)s::text
  AND coalesce(n.nspname = %(schema)s::text, pg_table_is_visible(c.oid));

-- name: relations
-- The names to suggest when one is not found.
SELECT n.nspname, c.relname, pg_table_is_visible(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE c.relkind IN ('r', 'p', 'v', 'm', 'f') AND n.nspname !~ '^pg_|^information_schema$';

-- name: columns
-- A relation's columns, without domains or length limits, and each one's place in the primary key.
WITH RECURSIVE typed AS (
    SELECT attnum, attname, attcollation, atttypid AS type
    FROM pg_attribute WHERE attrelid = %(oid)s AND attnum > 0 AND NOT attisdropped
    UNION ALL
    SELECT attnum, attname, attcollation, t.typbasetype
    FROM typed JOIN pg_type t ON t.oid = typed.type WHERE t.typtype = 'd'
)
SELECT attname, t.typname, format_type(t.oid, -1), t.oid, t.typlen,
       e.typname AS element,
       (SELECT b.typsend <> 0 AND b.typtype NOT IN ('c', 'p')
               AND (b.oid < 16384 OR b.typtype = 'b')
        FROM pg_type b WHERE b.oid = coalesce(e.oid, t.oid)) AS is_portable,
       CASE WHEN attcollation <> t.typcollation THEN attcollation::regcollation::text END,
       coalesce((SELECT collisdeterministic FROM pg_collation WHERE oid = attcollation), true),
       (SELECT array_position(conkey, attnum) FROM pg_constraint
        WHERE conrelid = %(oid)s AND contype = 'p')
FROM typed JOIN pg_type t ON t.oid = typed.type
LEFT JOIN pg_type e ON e.oid = t.typelem AND t.typcategory = 'A'
WHERE t.typtype <> 'd'
ORDER BY attnum;

-- name: pages
SELECT pg_relation_size(%(oid)s::oid) / current_setting('block_size')::bigint;

-- name: schema
-- Whether a schema exists, whether this role may create in it, and its comment.
SELECT has_schema_privilege(oid, 'CREATE') AND has_schema_privilege(oid, 'USAGE'),
       obj_description(oid, 'pg_namespace')
FROM pg_namespace WHERE nspname = %(schema)s::text;

-- name: session_facts
SELECT current_user, current_schema(), has_database_privilege(current_database(), 'CREATE'),
       current_setting('default_transaction_read_only')::boolean OR pg_is_in_recovery();

-- name: other_owner
-- A table's owner, if that is another role, and whether this role may become it.
SELECT relowner::regrole::text, pg_has_role(relowner, 'MEMBER')
FROM pg_class WHERE oid = %(oid)s AND pg_get_userbyid(relowner) <> current_user;

-- name: view_options
-- A view's options as a clause, such as WITH (security_barrier=true); empty if it has none.
SELECT coalesce((SELECT 'WITH (' || array_to_string(reloptions, ', ') || ')'
                 FROM pg_class WHERE oid = %(oid)s), '');

-- name: lock
SELECT CASE WHEN %(shared)s THEN pg_advisory_xact_lock_shared(hashtextextended(%(key)s, 0))
            ELSE pg_advisory_xact_lock(hashtextextended(%(key)s, 0)) END;

-- name: view_reads
-- Whether a view is defined on a table.
SELECT FROM pg_rewrite r
JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid
WHERE r.ev_class = %(view)s AND d.refclassid = 'pg_class'::regclass AND d.refobjid = %(table)s;

-- name: grants
-- What others may do with a relation, or with one of its columns.
SELECT CASE WHEN g.grantee = 0 THEN 'PUBLIC' ELSE g.grantee::regrole::text END,
       g.privilege_type, g.is_grantable, acl.attname
FROM pg_class c,
     LATERAL (SELECT NULL::name, c.relacl
              UNION ALL
              SELECT attname, attacl FROM pg_attribute WHERE attrelid = c.oid) AS acl(attname, list),
     aclexplode(acl.list) AS g
WHERE c.oid = %(oid)s AND g.grantee <> c.relowner;

-- name: column_facts
-- Whether this role owns a table, and for one of its columns, if it exists: whether the role may
-- update it, whether it can hold any label, and its comment.
SELECT pg_has_role(c.relowner, 'USAGE'),
       has_column_privilege(c.oid, a.attnum, 'UPDATE'),
       NOT a.attnotnull AND a.attgenerated = '' AND a.attidentity = '',
       col_description(c.oid, a.attnum)
FROM pg_class c LEFT JOIN pg_attribute a ON a.attrelid = c.oid AND a.attname = %(column)s::text
WHERE c.oid = %(oid)s;
