"""The part of a run that needs a disk, even if the run directory is in an object store."""

from pathlib import Path

from stages.core.hashing import digest_json
from stages.core.location import cache_folder
from stages.core.run import Run


def working_folder(run: Run) -> Path:
    """Where logs, Slurm's files and wandb's go."""
    root, chosen = run.store.root, run.config.launcher.folder
    if root.is_local and not chosen:
        return Path(root.path)
    return (Path(chosen) if chosen else cache_folder() / "runs") / f"{root.name}-{digest_json(str(root))[:8]}"
