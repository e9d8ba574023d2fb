"""A user's own connection to a test database, with the same methods for both kinds."""

import sqlite3
import sys
from subprocess import PIPE, Popen

import numpy as np
import psycopg

import shoal

SHOAL = [sys.executable, "-m", "shoal"]


class Db:
    def __init__(self, url):
        self.url = str(url)
        self.is_postgres = self.url.startswith("postgresql:")
        self.connection = self.connect()

    def connect(self):
        if self.is_postgres:
            return psycopg.connect(self.url, autocommit=True)
        return sqlite3.connect(self.url, isolation_level=None, timeout=30, check_same_thread=False)

    def sql(self, *statements):
        """The rows of the last statement."""
        for statement in statements:
            cursor = self.connection.execute(statement)
        return cursor.fetchall() if cursor.description is not None else None

    def column(self, query):
        return [row[0] for row in self.sql(query)]

    def columns(self, relation):
        return [
            c[0] for c in self.connection.execute(f"SELECT * FROM {relation} LIMIT 0").description
        ]

    def table(self, name, columns, rows=()):
        self.sql(f"CREATE TABLE {name} ({columns})")
        self.insert(name, rows)

    def insert(self, name, rows):
        rows = list(rows)
        if self.is_postgres:
            with self.connection.cursor().copy(f"COPY {name} FROM STDIN") as copy:
                for row in rows:
                    copy.write_row(row)
        elif rows:
            self.sql("BEGIN")
            marks = ",".join("?" * len(rows[0]))
            self.connection.executemany(f"INSERT INTO {name} VALUES ({marks})", rows)
            self.sql("COMMIT")

    def points(self, values, name="t"):
        """A table of id, x, y, z, x3.. from a matrix, or of id and x from a list."""
        rows = [row if isinstance(row, list | tuple) else [row] for row in _as_list(values)]
        names = feature_names(len(rows[0]) if rows else 1)
        columns = ", ".join(f"{column} double precision" for column in names)
        self.table(
            name, f"id integer PRIMARY KEY, {columns}", [(i, *r) for i, r in enumerate(rows)]
        )
        return names

    def cluster(self, table="t", **options):
        """DBSCAN into the result `r`, on column x with eps 1 and min_samples 2 unless told."""
        defaults = {"name": "r", "eps": 1, "min_samples": 2}
        features = {} if options.keys() & {"lon", "geometry", "text", "set"} else {"columns": ["x"]}
        return shoal.connect(self.url).cluster(table, "dbscan", **defaults | features | options)

    def labels(self, name="r", column="cluster", key="id"):
        return self.column(f"SELECT {column} FROM {name} ORDER BY {key}")

    def relations(self):
        """Everything that exists, to see that nothing was changed or left behind."""
        if not self.is_postgres:
            return sorted(self.column("SELECT name FROM sqlite_master"))
        return sorted(
            self.column(
                "SELECT nspname || '.' || coalesce(relname, '') FROM pg_namespace n "
                "LEFT JOIN pg_class ON relnamespace = n.oid "
                "WHERE nspname !~ '^pg_|^information_schema$'"
            )
        )

    def start(self, command, *arguments, **popen):
        """`shoal COMMAND DB ARGUMENTS` as a process."""
        words = [*SHOAL, *command.split(), self.url, *map(str, arguments)]
        return Popen(words, stdout=PIPE, stderr=PIPE, text=True, **popen)


def feature_names(count):
    return ["x", "y", "z", *(f"x{axis}" for axis in range(3, count))][:count]


def _as_list(values):
    return values.tolist() if isinstance(values, np.ndarray) else list(values)
