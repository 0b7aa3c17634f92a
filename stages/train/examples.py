"""What the trainer learns from: one prompt, its paired responses, and which beat which."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from stages.core.tables import Row, group_by
from stages.models.packing import Group


@dataclass(frozen=True)
class Response:
    sample_id: str
    token_ids: Sequence[int]
    reference_logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class Example:
    prompt: Sequence[int]
    pairs: Sequence[tuple[Response, Response]]  # chosen, rejected

    @property
    def responses(self) -> list[Response]:
        """Each once, however many pairs it is in."""
        return list({response.sample_id: response for pair in self.pairs for response in pair}.values())

    @property
    def group(self) -> Group:
        return Group(self.prompt, [response.token_ids for response in self.responses])


def responses_of(examples: Iterable[Example]) -> list[Response]:
    """In the order of the model's outputs."""
    return [response for example in examples for response in example.responses]


def make_examples(pairs: Iterable[Row], samples: Mapping[str, Row]) -> list[Example]:
    """One example per prompt, from the pairs of one iteration."""

    def response(name: str) -> Response:
        sample = samples[name]
        return Response(name, sample["completion_token_ids"], sample.get("reference_logprobs", ()))

    return [
        Example(
            prompt=samples[rows[0]["chosen_id"]]["prompt_token_ids"],
            pairs=[(response(row["chosen_id"]), response(row["rejected_id"])) for row in rows],
        )
        for rows in group_by("prompt_id", pairs).values()
    ]
