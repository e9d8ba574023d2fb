"""Alembic's entry point. `storage.catalog` passes the connection and the names to use."""

from alembic import context

_version = context.config.attributes["own_name"]("catalog_version")
context.configure(
    connection=context.config.attributes["connection"],
    version_table=_version.name,
    version_table_schema=_version.schema,
)
context.run_migrations()
