"""Finding the code that a user's reward function depends on, without running it."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from stages.core.config.score import PythonScorerConfig
from stages.core.errors import InputError
from stages.core.hashing import digest_bytes, digest_json


def import_roots(scorer: PythonScorerConfig) -> list[Path]:
    return [Path(scorer.file).parent, Path(scorer.import_root)]


def local_modules(scorer: PythonScorerConfig) -> dict[str, Path]:
    """By name, the modules under the import roots that the file imports, directly or not.

    The file itself is there too, under the empty name.
    """
    found: dict[str, Path] = {}
    waiting = [("", Path(scorer.file))]
    while waiting:
        name, path = waiting.pop()
        if name not in found:
            found[name] = path
            for parts in _imports(name, path):
                waiting.extend(_modules_along(parts, import_roots(scorer)))
    return found


def digest_sources(scorer: PythonScorerConfig) -> str:
    return digest_json(
        {name: digest_bytes(path.read_bytes()) for name, path in local_modules(scorer).items()}
    )


def files_by_name(scorer: PythonScorerConfig) -> dict[str, Path]:
    """By their paths under an import root, as in `rewards.py` and `scales/__init__.py`."""
    return {
        "/".join(path.parts[-1 - name.count(".") - (path.name == "__init__.py" and bool(name)) :]): path
        for name, path in local_modules(scorer).items()
    }


def digests_by_file(scorer: PythonScorerConfig) -> dict[str, str]:
    return {name: digest_bytes(path.read_bytes()) for name, path in files_by_name(scorer).items()}


def refuse_clashing_modules(scorers: Sequence[PythonScorerConfig]) -> None:
    """The scorers share one interpreter, where a module name can mean only one file."""
    seen: dict[str, Path] = {}
    for scorer in scorers:
        for name, path in local_modules(scorer).items():
            if name and not seen.setdefault(name, path).samefile(path):
                raise InputError(f"score.scorers: {seen[name]} and {path} are both `{name}`; rename one.")


def _imports(name: str, path: Path) -> Iterator[list[str]]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from None
    package = name.split(".") if path.name == "__init__.py" else name.split(".")[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) - node.level + 1] if node.level else []
            base += node.module.split(".") if node.module else []
            yield from ([*base, alias.name] for alias in node.names)


def _modules_along(parts: list[str], roots: list[Path]) -> Iterator[tuple[str, Path]]:
    """Importing a.b.c also runs a and a.b."""
    for depth in range(1, len(parts) + 1):
        stem = "/".join(parts[:depth])
        files = (root / file for root in roots for file in (f"{stem}/__init__.py", f"{stem}.py"))
        if found := next((file for file in files if file.is_file()), None):
            yield ".".join(parts[:depth]), found
