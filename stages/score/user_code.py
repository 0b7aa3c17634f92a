"""Importing a user's reward function, from exactly the source that its key covers."""

import contextlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from stages.core.config.score import PythonScorerConfig
from stages.core.errors import InputError
from stages.core.hashing import digest_json
from stages.core.python_source import import_roots, local_modules

_imported: dict[str, tuple[Path, bytes]] = {}  # by module name: the file, and what it held


def load_function(scorer: PythonScorerConfig) -> Callable[..., Any]:
    file = Path(scorer.file)
    own_name = f"baton_reward_{digest_json(scorer.file)[:8]}"
    _forget_outdated({name or own_name: path for name, path in local_modules(scorer).items()})
    roots = [str(root) for root in import_roots(scorer)]
    sys.path[:] = dict.fromkeys(roots + sys.path)
    # Once per file, however many scorers name it: it may load a model, or be pickled for a pool.
    module = sys.modules.get(own_name) or _execute(own_name, file)
    function: Callable[..., Any] | None = getattr(module, scorer.function_name, None)
    if not callable(function):
        defined = ", ".join(key for key, value in vars(module).items() if inspect.isfunction(value))
        raise InputError(f"{file} has no function {scorer.function_name!r}. It has: {defined or 'none'}.")
    return function


def _forget_outdated(modules: dict[str, Path]) -> None:
    current = {name: (path.resolve(), path.read_bytes()) for name, path in modules.items()}
    if any(_imported.get(name, state) != state for name, state in current.items()):
        for name in _imported:
            sys.modules.pop(name, None)
        _imported.clear()
    _imported.update(current)
    # Python trusts a .pyc whose source has the same size and was changed in the same second.
    for path in modules.values():
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    importlib.invalidate_caches()


def _execute(name: str, file: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
        line = frames[-1].lineno if frames else 1
        raise InputError(f"{file}, line {line}: importing it raised {error!r}") from None
    return module
