"""The `track` section: where metrics go beside the run's own file."""

from pydantic import NonNegativeInt, PositiveFloat

from stages.core.config.fields import Section, Text


class TrackConfig(Section):
    """Trackers that get the run's figures too. `metrics.jsonl` is written without any."""

    wandb: bool = False
    """Send the metrics, sample tables and settings to Weights & Biases. Needs the `wandb` extra."""
    tensorboard: bool = False
    """Write the same as event files in the run's `tensorboard` folder. Needs the `tensorboard` extra."""
    project: Text | None = None
    """The wandb project. By default `$WANDB_PROJECT`, or else `baton`."""
    entity: Text | None = None
    """The wandb team or user. By default `$WANDB_ENTITY`, or else the account's own."""
    samples: NonNegativeInt = 16
    """How many responses each sample table holds. With 0, no prompt or response reaches a tracker."""
    timeout: PositiveFloat = 60.0
    """How many seconds a command waits at its end for a tracker that makes no progress."""

    @property
    def trackers(self) -> list[str]:
        """Each is also the name of its library and of its extra."""
        return ["wandb"] * self.wandb + ["tensorboard"] * self.tensorboard
