"""Telling a hung worker from a slow one."""

import time
from collections.abc import Hashable, Sequence

from stages.core.config.running import LauncherConfig


class Watchdog:
    """Times how long each sign has stayed the same, on this clock alone."""

    def __init__(self, config: LauncherConfig) -> None:
        self.config = config
        self._seen: dict[Hashable, tuple[object, float]] = {}

    def verdict(self, pulses: Sequence[bytes | None], progress: object, is_working: bool) -> str | None:
        """Why the worker counts as hung, if it does. `pulses` has one per rank."""
        config = self.config
        silence = max(self._unchanged_for(rank, pulse) for rank, pulse in enumerate(pulses))
        stall = self._unchanged_for("progress", (progress, is_working))
        if silence > config.heartbeat_seconds:
            return f"had no heartbeat for launcher.heartbeat_seconds = {config.heartbeat_seconds:g}"
        if is_working and config.stall_seconds and stall > config.stall_seconds:
            return f"made no progress for launcher.stall_seconds = {config.stall_seconds:g}"
        return None

    def _unchanged_for(self, sign: Hashable, value: object) -> float:
        now = time.monotonic()
        if sign not in self._seen or self._seen[sign][0] != value:
            self._seen[sign] = value, now
        return now - self._seen[sign][1]
