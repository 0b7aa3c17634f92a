"""The configs and sample files that `baton init` writes: one folder per recipe."""

from pathlib import Path

from stages.core.errors import InputError

_HOME = Path(__file__).parent


def write_recipe(name: str, folder: Path) -> list[Path]:
    """Copy a recipe into `folder`. If that would change one of the user's files, write nothing."""
    names = sorted(config.parent.name for config in _HOME.glob("*/pipeline.yaml"))
    if name not in names:
        raise InputError(f"There is no recipe {name!r}. The recipes are: {', '.join(names)}.")
    sources = sorted(file for file in (_HOME / name).rglob("*") if file.is_file())
    files = {folder / source.relative_to(_HOME / name): source.read_bytes() for source in sources}
    try:
        for target, content in files.items():
            if target.exists() and target.read_bytes() != content:
                raise InputError(f"{target} exists already. Nothing was written; name another folder.")
        for target, content in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error}") from None
    return list(files)
