"""A user's reward function, called as TRL calls it."""

import asyncio
import contextlib
import copy
import importlib.util
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from stages.core.config import PythonScorerConfig
from stages.core.errors import InputError
from stages.core.job import log
from stages.core.python_source import digest_sources, local_sources
from stages.core.run import Run
from stages.core.sources import changed_during_run
from stages.score.scorer import Failed, Outcome, Progress, Response


class PythonScorer:
    def __init__(self, run: Run, config: PythonScorerConfig) -> None:
        if digest_sources(Path(config.file)) != run.pins[config.file].digest:
            raise changed_during_run(config.file)
        self.config = config
        self.function = _load_function(Path(config.file), config.function_name)
        self.signature = inspect.signature(self.function)
        self.loop: asyncio.AbstractEventLoop | None = None

    def score(self, responses: Sequence[Response], progress: Progress) -> list[Outcome]:
        outcomes = self._try(responses)
        if isinstance(outcomes, Failed):
            # One bad row must not cost the others their scores.
            return [self._score_alone(response, progress) for response in responses]
        progress(len(responses))
        return outcomes

    def _score_alone(self, response: Response, progress: Progress) -> Outcome:
        for _ in range(self.config.retries + 1):
            if not isinstance(outcomes := self._try([response]), Failed):
                break
        progress(1)
        return outcomes if isinstance(outcomes, Failed) else outcomes[0]

    def _try(self, responses: Sequence[Response]) -> list[Outcome] | Failed:
        arguments = self._arguments(responses)
        try:
            returned = self.function(**arguments)
            if inspect.isawaitable(returned):
                # One loop for all calls, because clients that the function keeps are tied to theirs.
                self.loop = self.loop or asyncio.new_event_loop()
                returned = self.loop.run_until_complete(returned)
        except Exception as error:
            if len(responses) > 1:
                log.exception("%s raised; scoring its rows one at a time", self.config.function)
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return Failed("raised", f"{error!r} at {Path(frame.filename).name}, line {frame.lineno}")
        values = returned.tolist() if hasattr(returned, "tolist") else returned
        if not isinstance(values, list | tuple) or len(values) != len(responses):
            raise InputError(
                f"{self.config.function} must return a list with one number or None for each of its "
                f"{len(responses)} completions, but returned {values!r:.100}"
            )
        return [_outcome(value) for value in values]

    def _arguments(self, responses: Sequence[Response]) -> dict[str, list[Any]]:
        # Copied, so that a function that edits its arguments cannot change a retry or another sample.
        responses = [copy.deepcopy(response) for response in responses]
        offered: dict[str, list[Any]] = {
            "prompts": [response.prompt for response in responses],
            "completions": [_completion(response) for response in responses],
            "completion_ids": [response.completion_ids for response in responses],
            **{column: [response.extra[column] for response in responses] for column in responses[0].extra},
        }
        parameters = self.signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        arguments = {name: values for name, values in offered.items() if takes_all or name in parameters}
        try:
            self.signature.bind(**arguments)
        except TypeError as error:
            raise InputError(f"{self.config.function}: {error}. It is given {', '.join(offered)}.") from None
        return arguments


def _completion(response: Response) -> str | list[dict[str, str]]:
    if isinstance(response.prompt, str):
        return response.completion
    return [{"role": "assistant", "content": response.completion}]


def _outcome(value: Any) -> Outcome:
    if value is None:
        return Failed("returned_none")
    try:
        return float(value) if math.isfinite(value) else Failed("not_finite", repr(value))
    except (TypeError, ValueError, OverflowError):
        return Failed("not_a_number", f"{value!r:.60}")


def _load_function(file: Path, name: str) -> Callable[..., Any]:
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    # Python trusts a cached module or .pyc after an edit; the key says that this source is what runs.
    sources = {str(path) for path in local_sources(file)}
    for loaded, module in list(sys.modules.items()):
        if isinstance(module, type(sys)) and vars(module).get("__file__") in sources:
            del sys.modules[loaded]
    for source in sources:
        if (cached := Path(importlib.util.cache_from_source(source))).exists():
            with contextlib.suppress(OSError):
                cached.unlink()
    importlib.invalidate_caches()

    spec = importlib.util.spec_from_file_location(f"baton_reward_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)
        ]
        raise InputError(f"{file}, line {lines[-1] if lines else 1}: importing it raised {error!r}") from None
    function = getattr(module, name, None)
    if not callable(function):
        defined = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise InputError(f"{file} has no function {name!r}. It has: {', '.join(defined) or 'none'}.")
    return function
