from rich.console import Console

from stages.core.plan import Plan


def check(plan: Plan, console: Console, *, as_json: bool = False) -> None:
    raise NotImplementedError
