"""Settings as they may leave the machine: without its paths, and without what could hold a secret."""

import re
from typing import Any

# Placement, addresses and shell lines, at any depth. None of them shapes a model.
_PRIVATE = frozenset(
    {"run_dir", "launcher", "track", "python", "env", "slurm", "url", "api_key_env", "import_root"}
)


def public(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: public(inner) for name, inner in value.items() if name not in _PRIVATE}
    if isinstance(value, list | tuple):
        return [public(inner) for inner in value]
    return public_name(value) if isinstance(value, str) else value


def public_name(source: str) -> str:
    """A path or URL is cut to its last part, without any query. Hub names and other text stay whole."""
    if re.match(r"[\w+:-]+://", source):
        source = re.split(r"[?#]", source)[0]
    elif not re.match(r"/[^/\n]+/", source):
        return source
    return source.rstrip("/").rpartition("/")[2]
