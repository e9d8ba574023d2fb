"""The tables of requests and schedules."""

import sqlalchemy as sa
from alembic import context, op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    table = context.config.attributes["own_name"]("requests")
    op.create_table(
        table.name,
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        *(sa.Column(name, sa.Text) for name in ("name", "source", "algorithm", "options")),
        sa.Column("state", sa.Text, nullable=False, server_default="queued"),
        sa.Column("attempts", sa.Integer, nullable=False, server_default="0"),
        sa.Column("due", sa.Float, nullable=False, server_default="0"),
        sa.Column("leader", sa.BigInteger),
        *(sa.Column(name, sa.Text) for name in ("made_in", "progress", "error", "result")),
        sa.Column("requested", sa.DateTime(True), server_default=sa.func.current_timestamp()),
        *(sa.Column(name, sa.DateTime(True)) for name in ("started", "finished")),
        schema=table.schema,
    )
    op.create_index(f"{table.name}_state", table.name, ["state"], schema=table.schema)
    table = context.config.attributes["own_name"]("schedules")
    op.create_table(
        table.name,
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("cron", sa.Text, nullable=False),
        sa.Column("timezone", sa.Text, nullable=False),
        sa.Column("due", sa.BigInteger, nullable=False),
        schema=table.schema,
    )
