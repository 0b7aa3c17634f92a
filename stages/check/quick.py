from collections.abc import Callable

from stages.core.plan import Plan


def quick_check(plan: Plan, say: Callable[[str], None]) -> None:
    pass
