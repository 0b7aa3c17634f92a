"""Every setting, with its default and its limits. docs/configuration.md is generated from the docstrings."""

from stages.core.config.pipeline import BuildConfig, ChecksConfig, Config, GenerateConfig

__all__ = ["BuildConfig", "ChecksConfig", "Config", "GenerateConfig"]
