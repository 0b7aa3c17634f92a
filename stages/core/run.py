"""A run: its directory, its config, and the pinned sources that the config names."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from stages.core.config import Config
from stages.core.errors import InputError
from stages.core.location import Location
from stages.core.manifest import FORMAT_VERSION, Manifest, parse_record
from stages.core.sources import Pin, model_folder, pin_sources, read_pinned
from stages.core.store import Store
from stages.core.text import decode_text

RECORD_FILE = "run.json"


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    config: Config
    pins: dict[str, Pin]


@dataclass(frozen=True)
class Run:
    config: Config
    pins: dict[str, Pin]
    store: Store

    @classmethod
    def from_config(cls, config: Config) -> Run:
        """Pin the sources as they are now. Nothing is written."""
        root = Location.parse(config.run_dir)
        known = cls.open(config.run_dir).pins if (root / RECORD_FILE).exists() else {}
        return cls(config, pin_sources(config, known), Store(root))

    @classmethod
    def open(cls, run_dir: str, record_file: str = RECORD_FILE) -> Run:
        """The run as it was last started, wherever its directory is now."""
        root = Location.parse(run_dir)
        data = (root / record_file).read_if_present()
        if data is None:
            raise InputError(f"{run_dir} is not a run directory: it has no {record_file}.")
        record = parse_record(RunRecord, data, str(root / record_file))
        return cls(record.config, record.pins, Store(root))

    def save(self, record_file: str = RECORD_FILE) -> None:
        record = RunRecord(config=self.config, pins=self.pins)
        try:
            (self.store.root / record_file).write(record.model_dump_json(indent=1).encode())
        except OSError as error:
            raise InputError(f"run_dir: cannot write to {self.store.root}: {error}") from None

    def model_folder(self, source: str, *, weights: bool = True) -> Path:
        return model_folder(
            source, self.pins[source], weights=weights, trust_remote_code=self.config.trust_remote_code
        )

    def policy_folder(self, trained: Manifest | None) -> Path:
        """The policy in a train artifact; without one, the model that the run starts from."""
        if trained is None:
            return self.model_folder(self.config.model)
        return self.store.local_folder(trained, "policy")

    def policy_digest(self, trained: Manifest | None) -> str:
        return trained.digest_of("policy/") if trained else self.pins[self.config.model].digest

    def read_source(self, source: str) -> bytes:
        return read_pinned(source, self.pins[source])

    def read_text(self, source: str) -> str:
        return decode_text(self.read_source(source), source)
