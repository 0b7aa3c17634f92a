"""Every setting, with its default and its limits. docs/configuration.md explains them."""

from stages.core.config.pipeline import BuildConfig, ChecksConfig, Config, GenerateConfig

__all__ = ["BuildConfig", "ChecksConfig", "Config", "GenerateConfig"]
