"""The `track` section: where metrics go beside the run's own file."""

from stages.core.config.fields import Section


class TrackConfig(Section):
    pass
