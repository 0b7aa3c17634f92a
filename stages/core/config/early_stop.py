"""The `early_stop` section."""

from pydantic import PositiveFloat, PositiveInt

from stages.core.config.fields import Section


class EarlyStopConfig(Section):
    """Rules that end a run before its last iteration, at the first evaluated policy that meets one."""

    UNKEYED = frozenset({"max_kl", "target_reward", "patience"})

    max_kl: PositiveFloat | None = None
    """Stop when the held-out KL from policy 0, in nats per response, is above this."""
    target_reward: float | None = None
    """Stop when the mean held-out reward reaches this."""
    patience: PositiveInt | None = None
    """Stop after this many evaluations in a row with no new best held-out reward (offline, loss)."""

    @property
    def is_on(self) -> bool:
        return any(rule is not None for rule in (self.max_kl, self.target_reward, self.patience))

    def check(self, *, is_evaluated: bool, has_rewards: bool, has_kl: bool) -> None:
        if self.is_on and not is_evaluated:
            raise ValueError("early_stop: needs a train section, and data.eval or data.eval_share")
        if self.max_kl and not (has_rewards and has_kl):
            raise ValueError("early_stop.max_kl: needs a policy that samples (generate), and evaluate.kl")
        if self.target_reward is not None and not has_rewards:
            raise ValueError("early_stop.target_reward: this run is evaluated by loss; see patience")
