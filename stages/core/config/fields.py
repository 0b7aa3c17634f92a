"""The kinds of value that settings hold, and what all sections share."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
)


def _config_folder(info: ValidationInfo) -> Path | None:
    """None for a config read back from a run directory, whose paths are resolved already."""
    return info.context["folder"] if info.context else None


def _resolve_path(value: str, info: ValidationInfo) -> str:
    if not value.strip():
        raise ValueError("must not be empty")
    if re.search(r"://[^/]*:[^/]*@", value):
        raise ValueError("a URL must not hold a password, as the run records it; use the environment")
    folder = _config_folder(info)
    if folder is None or "://" in value:
        return value
    return str(folder / Path(value).expanduser())


def without_policy(source: str) -> str:
    """`RUN@3` and `RUN@best` name one policy of a run directory."""
    return re.sub(r"@(\d+|best)$", "", source)


def _resolve_model(value: str, info: ValidationInfo) -> str:
    """A folder wins over a hub name, and so does anything that is written like a path."""
    resolved, folder = _resolve_path(value, info), _config_folder(info)
    could_be_on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", value)
    return value if folder and could_be_on_hub and not Path(without_policy(resolved)).exists() else resolved


def _resolve_template(value: str, info: ValidationInfo) -> str:
    return value if value in ("auto", "none") else _resolve_path(value, info)


def _resolve_interpreter(value: str, info: ValidationInfo) -> str:
    return _resolve_path(value, info) if "/" in value else value


def _resolve_function(value: str, info: ValidationInfo) -> str:
    source, _, name = value.rpartition(":")
    if not source.endswith(".py") or not name.isidentifier():
        raise ValueError('must be a Python file and a function in it, as in "rewards.py:brevity"')
    return f"{_resolve_path(source, info)}:{name}"


def listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_rule(value: Any) -> Any:
    if value in ("keep", "drop") or type(value) in (int, float):
        return value
    raise ValueError(f"must be keep, drop or a number, not {value!r}")


def _check_name(value: str) -> str:
    if not value or "/" in value or not value.isprintable():
        raise ValueError("must be printable text without a slash")
    return value


def _check_endpoint(value: str) -> str:
    if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", value):
        raise ValueError("must be like http://HOST:PORT/v1, with no password or query, as the run records it")
    return value


def _check_variable(value: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
        raise ValueError("must be the name of an environment variable, in capitals, and not the key itself")
    return value


def _check_environment(values: dict[str, str | int]) -> dict[str, str | int]:
    for name, value in values.items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name) or "\0" in str(value):
            raise ValueError(f"{name!r} is not a name and value that an environment can hold")
        if re.search(r"(^|_)(TOKEN|SECRET|PASSWORD|KEY)($|_)", name.upper()):
            raise ValueError(f"{name} looks like a secret, which the run would record; export it instead")
        if name == "CUDA_VISIBLE_DEVICES":
            raise ValueError("CUDA_VISIBLE_DEVICES is set from the stage's `devices`")
    return values


def _check_devices(value: Any) -> Any:
    if value in ("auto", "cpu"):
        return value
    numbers = listed(value)
    if (
        numbers
        and all(type(one) is int and one >= 0 for one in numbers)
        and len(set(numbers)) == len(numbers)
    ):
        return numbers
    raise ValueError(f"must be auto, cpu, or different GPU numbers as in [0, 1], not {value!r}")


Text = Annotated[str, Field(min_length=1)]
PathOrUrl = Annotated[str, AfterValidator(_resolve_path)]
ModelName = Annotated[str, AfterValidator(_resolve_model)]
ChatTemplate = Annotated[str, AfterValidator(_resolve_template)]
Share = Annotated[float, Field(ge=0, le=1)]
Dtype = Literal["auto", "float32", "bfloat16"]
Bits = Literal[4, 8]
Function = Annotated[str, AfterValidator(_resolve_function)]
ScorerName = Annotated[str, AfterValidator(_check_name)]
ResponseRule = Annotated[Literal["keep", "drop"] | float, BeforeValidator(_check_rule)]


class Section(BaseModel):
    """What all sections share: no unknown keys, no coercion, and a say in the keys of steps."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    # Settings that say where or how fast a stage runs, or when it gives up, and never what it makes.
    UNKEYED: ClassVar[frozenset[str]] = frozenset()

    def keyed(self, omit: Collection[str] = ()) -> dict[str, Any]:
        """Defaults stay out, so a release that adds a setting leaves old keys as they are."""
        values = self.model_dump(exclude={*omit, *self.UNKEYED}, exclude_defaults=True)
        inner = {name: getattr(self, name) for name in values}
        return values | {
            name: section.keyed() for name, section in inner.items() if isinstance(section, Section)
        }


class Endpoint(Section):
    """An OpenAI-compatible server, reached through the `openai` extra."""

    UNKEYED = frozenset({"url", "api_key_env", "concurrency", "retries", "timeout"})

    url: Annotated[str, AfterValidator(_check_endpoint)]
    """Up to and including `/v1`, with no password or query."""
    model: Text
    """The name that the server knows. If the model behind it changes, use `baton stage --force`."""
    api_key_env: Annotated[str, AfterValidator(_check_variable)] | None = None
    """The environment variable that holds the key. No other is read, and the key is never stored."""
    concurrency: PositiveInt = 8
    """Requests open at once."""
    retries: NonNegativeInt = 5
    """How often a request is repeated after a 408, 409, 429, 5xx, timeout or lost connection."""
    timeout: PositiveFloat = 120.0
    """Seconds for one request."""


class StageSection(Section):
    """A stage that runs in a worker of its own. `prepare` takes these from `generate`, or else from
    `train`."""

    UNKEYED = frozenset({"python", "threads", "env"})

    python: Annotated[str, AfterValidator(_resolve_interpreter)] | None = None
    """Its interpreter, so that vLLM and the trainer can have separate environments. Baton must be installed
    in it. By default, Baton's own."""
    threads: PositiveInt | None = None
    """Threads of each process. By default the libraries choose, and ranks split the cores."""
    env: Annotated[dict[str, str | int], AfterValidator(_check_environment)] = {}
    """Variables to add, such as `{NCCL_SOCKET_IFNAME: ib0}`. The run records them, so names like a secret's
    are refused: export those."""


class SlurmConfig(Section):
    """What a Slurm job asks for. A stage's own settings go before the launcher's."""

    partition: Text | None = None
    """By default, the cluster's."""
    account: Text | None = None
    """By default, the cluster's."""
    minutes: Annotated[int, Field(ge=2)] | None = None
    """The time limit, after which the job is requeued. By default, 240."""
    cpus: PositiveInt | None = None
    """On each node. By default the stage's `threads`, or 2, for each process."""
    memory_gb: PositiveFloat | None = None
    """On each node. By default, the cluster's."""
    gpu_type: Text | None = None
    """By default, any. GPUs are asked for as the stage needs them, if the partition has any."""
    options: dict[str, str | int | bool] = {}
    """Other `sbatch` options, such as `{qos: high, exclusive: true}`."""
    setup: Annotated[list[Text], BeforeValidator(listed)] = []
    """Shell lines that run first."""


class ModelStageSection(StageSection):
    """A stage that can use GPUs."""

    UNKEYED = StageSection.UNKEYED | {"devices", "slurm"}

    devices: Annotated[Literal["auto", "cpu"] | list[NonNegativeInt], BeforeValidator(_check_devices)] = (
        "auto"
    )
    """GPUs are counted within `CUDA_VISIBLE_DEVICES`. Name as many as the stage's workers or ranks need."""
    slurm: SlurmConfig = SlurmConfig()
    """What this stage's jobs ask for."""
