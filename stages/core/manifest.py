"""The record that makes an artifact exist."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from stages.core.errors import InputError
from stages.core.hashing import digest_json

FORMAT_VERSION = 1

Record = TypeVar("Record", bound=BaseModel)


class FileEntry(BaseModel):
    size: int
    digest: str


class RowCounts(BaseModel):
    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}

    def describe_drops(self) -> str:
        return ", ".join(f"{count} {reason}" for reason, count in self.dropped.items())


class InputEntry(BaseModel):
    name: str
    key: str
    digest: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    name: str
    key: str
    attempt: int
    prefix: str  # of the files, relative to the run directory
    digest: str
    files: dict[str, FileEntry]
    inputs: dict[str, InputEntry]
    settings: dict[str, Any]
    libraries: dict[str, str]
    rows: RowCounts
    summary: dict[str, Any]
    notes: dict[str, str]
    warnings: dict[str, str]
    started: float
    seconds: float

    def digest_of(self, part: str) -> str:
        """The digest of the files whose names start with `part`."""
        return digest_files({name: file for name, file in self.files.items() if name.startswith(part)})


def digest_files(files: dict[str, FileEntry]) -> str:
    return digest_json({name: file.digest for name, file in files.items()})


def check_format_version(version: int, name: str) -> None:
    if version > FORMAT_VERSION:
        raise InputError(
            f"{name} has format version {version}, and this Baton reads up to {FORMAT_VERSION}. "
            "Upgrade Baton."
        )


def parse_record(kind: type[Record], data: bytes, name: str) -> Record:
    """Read a versioned JSON file of the run directory."""
    try:
        values = json.loads(data)
        check_format_version(values["format_version"], name)
        return kind.model_validate(values)
    except (ValueError, KeyError, TypeError, ValidationError) as error:
        raise InputError(f"{name} is damaged ({error}). Delete it, and `baton run` makes it again.") from None
