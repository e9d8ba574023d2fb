"""Alembic revisions of the catalog. They run by themselves, inside the publishing transaction."""

REVISIONS = ("0001", "0002", "0003")
"""Oldest first. With this list, a catalog that is up to date is opened without loading Alembic."""
