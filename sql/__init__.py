"""Fixed SQL, one folder per dialect. A line `-- name: x` begins the statement called x."""

import functools
import re
from importlib.resources import files


@functools.cache
def statements(dialect: str) -> dict[str, str]:
    """A dialect's statements by name, without the comments that describe them."""
    text = files(__name__).joinpath(dialect, "queries.sql").read_text("utf-8")
    _, *parts = re.split(r"^-- name: (\w+)\n(?:--.*\n)*", text, flags=re.MULTILINE)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))
