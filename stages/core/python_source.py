"""Finding the code that a user's reward function depends on, without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path

from stages.core.errors import InputError
from stages.core.hashing import digest_bytes, digest_json


def local_sources(file: Path) -> set[Path]:
    """`file`, and every module in or below its folder that it imports, directly or not."""
    found: set[Path] = set()
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if path not in found:
            found.add(path)
            waiting.extend(_imported_files(path, file.parent))
    return found


def digest_sources(file: Path) -> str:
    return digest_json(
        {
            "" if path == file else path.relative_to(file.parent).as_posix(): digest_bytes(path.read_bytes())
            for path in local_sources(file)
        }
    )


def _imported_files(path: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(path.read_bytes())
    except SyntaxError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}") from None
    package = path.relative_to(root).parts[:-1]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _files_along(root, alias.name.split("."))
        elif isinstance(node, ast.ImportFrom):
            base = list(package[: len(package) - node.level + 1]) if node.level else []
            base += node.module.split(".") if node.module else []
            for alias in node.names:
                yield from _files_along(root, [*base, alias.name])


def _files_along(root: Path, parts: list[str]) -> Iterator[Path]:
    """Importing a.b.c also runs a and a.b."""
    for part in parts:
        yield from (path for path in (root / f"{part}.py", root / part / "__init__.py") if path.is_file())
        root /= part
