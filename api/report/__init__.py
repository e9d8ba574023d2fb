"""Pictures of a clustering, and the page that has them all."""

from importlib.util import find_spec

from shoal.engine.errors import InputError

if not (find_spec("matplotlib") and find_spec("jinja2")):
    raise InputError('pictures and reports need their extra: pip install ".[report]" in a clone')
