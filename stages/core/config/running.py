"""The sections that say where a run's workers are placed, and what it keeps."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from stages.core.config.fields import PathOrUrl, Section, SlurmConfig


class LauncherConfig(Section):
    kind: Literal["local", "slurm"] = "local"
    retries: NonNegativeInt = 2
    heartbeat_seconds: Annotated[float, Field(ge=3)] = 120.0
    stall_seconds: PositiveFloat | None = 3600.0
    stop_seconds: NonNegativeFloat = 300.0
    slurm: SlurmConfig = SlurmConfig()
    in_allocation: bool = False
    orphan_seconds: Annotated[float, Field(ge=10)] = 600.0
    folder: PathOrUrl | None = None

    @model_validator(mode="after")
    def _check_folder(self) -> Self:
        if self.folder and "://" in self.folder:
            raise ValueError("folder must be on a disk that every node mounts, and not a URL")
        return self


class RetentionConfig(Section):
    last: PositiveInt | None = 8
    states: PositiveInt | None = 4
    every: PositiveInt | None = None
    best: NonNegativeInt = 1
