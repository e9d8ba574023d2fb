"""The tables of clusterings, indexes and change logs."""

import sqlalchemy as sa
from alembic import context, op

revision = "0001"
down_revision = None


def upgrade() -> None:
    table = context.config.attributes["own_name"]("clusterings")
    op.create_table(
        table.name,
        sa.Column("schema", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("definition", sa.JSON, nullable=False),
        sa.Column("fit", sa.JSON, nullable=False),
        sa.Column("result", sa.Text, nullable=False),
        sa.Column("basis", sa.JSON, nullable=False),
        sa.Column("next_id", sa.BigInteger, nullable=False),
        sa.Column("facts", sa.JSON, nullable=False),
        schema=table.schema,
    )
    table = context.config.attributes["own_name"]("indexes")
    op.create_table(
        table.name,
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("definition", sa.JSON, nullable=False),
        sa.Column("state", sa.JSON, nullable=False),
        schema=table.schema,
    )
    table = context.config.attributes["own_name"]("captures")
    op.create_table(
        table.name,
        sa.Column("token", sa.Text, primary_key=True),
        sa.Column("source", sa.Text, nullable=False),
        sa.Column("key", sa.JSON, nullable=False),
        sa.Column("epoch", sa.Text, nullable=False),
        sa.Column("stamp", sa.Text, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("horizon", sa.BigInteger, nullable=False),
        schema=table.schema,
    )
