"""One line about a finished step."""

from stages.core.manifest import Manifest
from stages.core.steps import Step


def number(value: float | None, form: str = ".3f") -> str:
    return "none" if value is None else format(value, form)


def with_interval(value: float | None, bounds: list[float] | None, form: str = ".3f") -> str:
    return number(value, form) + (f" [{bounds[0]:{form}}, {bounds[1]:{form}}]" if bounds else "")


def describe(step: Step, manifest: Manifest) -> str:
    rows, summary = manifest.rows, manifest.summary
    match step.kind:
        case "prepare":
            what = f"{rows.kept} prompts"
        case "generate":
            what = (
                f"{rows.kept} samples, {summary['tokens']} tokens, "
                f"{summary['unfinished_share']:.0%} cut off, {summary['duplicate_share']:.0%} duplicates"
            )
        case "scorer" | "reference":
            what = f"{rows.kept} samples"
        case "score":
            what = f"mean reward {number(summary['reward_mean'])}"
        case "build":
            what = f"{summary['pairs']} pairs"
        case "train":
            what = f"{summary['steps']} steps, loss {summary['loss']:.3f}, accuracy {summary['accuracy']:.0%}"
        case "evaluate":
            what = f"held-out reward {with_interval(summary['reward_mean'], summary['reward_interval'])}"
    return f"{what}; left out: {rows.describe_drops()}" if rows.dropped else what


def label(step: Step) -> str:
    where = f"policy {step.policy}" if step.held_out else f"iteration {step.iteration}"
    if step.kind == "prepare":
        where = "data.eval" if step.held_out else "data.train"
    return f"{where:<13} {step.kind:<9}"
