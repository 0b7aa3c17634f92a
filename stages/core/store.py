"""Immutable artifacts: files under a fresh prefix, then one manifest, created exclusively."""

import itertools
import shutil
import tempfile
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from stages.core.errors import StageError
from stages.core.hashing import digest_bytes, digest_stream
from stages.core.location import Location, cache_folder
from stages.core.manifest import FileEntry, Manifest, parse_record


class Store:
    def __init__(self, root: Location) -> None:
        self.root = root

    def find(self, shelf: str, key: str) -> Manifest | None:
        """The highest committed attempt at `key`."""
        latest = None
        for attempt in itertools.count():
            file = self.manifest_file(shelf, key, attempt)
            if (data := file.read_if_present()) is None:
                break
            latest = parse_record(Manifest, data, str(file))
        return latest

    def has_any(self, shelf: str) -> bool:
        """Whether anything was ever committed on this shelf, under any key."""
        folder = self.root / "artifacts" / shelf
        keys = folder.fs.ls(folder.path, detail=False) if folder.exists() else []
        return any(self.manifest_file(shelf, Path(key).name, 0).exists() for key in keys)

    def manifest_file(self, shelf: str, key: str, attempt: int) -> Location:
        return self.root / "artifacts" / shelf / key / f"manifest-{attempt}.json"

    def read(self, manifest: Manifest, name: str) -> bytes:
        file = self.root / manifest.prefix / name
        data = file.read_if_present()
        if data is None or digest_bytes(data) != manifest.files[name].digest:
            raise damaged(file, manifest)
        return data

    def local_folder(self, manifest: Manifest, part: str) -> Path:
        """The artifact's folder `part` on this machine, for libraries that need real paths."""
        remote = self.root / manifest.prefix
        folder = Path(remote.path) if remote.is_local else cache_folder() / "artifacts" / manifest.digest
        for name, entry in manifest.files.items():
            if not name.startswith(f"{part}/"):
                continue
            file = folder / name
            if not remote.is_local and not file.exists() and (remote / name).exists():
                (remote / name).download(file)
            if not file.exists() or file.stat().st_size != entry.size:
                raise damaged(remote / name, manifest)
        return folder / part


def damaged(file: Location, manifest: Manifest) -> StageError:
    return StageError(
        f"{file} is missing or differs from its manifest. "
        f"Make {manifest.name} again with `baton stage ... --force`."
    )


class Draft:
    """An artifact being written. Nobody else can see it until `commit`."""

    def __init__(self, store: Store, shelf: str, key: str) -> None:
        self._store, self._shelf = store, shelf
        self.prefix = f"artifacts/{shelf}/{key}/{uuid.uuid4().hex[:8]}"
        self._target = store.root / self.prefix

    @cached_property
    def folder(self) -> Path:
        if not self._target.is_local:
            return Path(tempfile.mkdtemp(prefix="baton-draft-"))
        Path(self._target.path).mkdir(parents=True)
        return Path(self._target.path)

    def seal(self) -> dict[str, FileEntry]:
        """Digest the files and put them in the store."""
        paths = sorted(path for path in self.folder.rglob("*") if path.is_file())
        with ThreadPoolExecutor(4) as pool:
            return dict(pool.map(self._seal_file, paths))

    def commit(self, manifest: Manifest) -> Manifest:
        """Return the manifest that counts: this one, or that of a writer who got there first."""
        file = self._store.manifest_file(self._shelf, manifest.key, manifest.attempt)
        file.create(manifest.model_dump_json(indent=1).encode())
        return parse_record(Manifest, file.read(), str(file))

    def discard(self) -> None:
        self.release()
        self._target.remove()

    def release(self) -> None:
        if not self._target.is_local and "folder" in vars(self):
            shutil.rmtree(self.folder, ignore_errors=True)

    def _seal_file(self, path: Path) -> tuple[str, FileEntry]:
        name = path.relative_to(self.folder).as_posix()
        with path.open("rb") as stream:
            entry = FileEntry(size=path.stat().st_size, digest=digest_stream(stream))
        if not self._target.is_local:
            self._target.fs.put_file(str(path), (self._target / name).path)
        return name, entry
