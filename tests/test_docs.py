"""The manual against the code."""

from stages.core.config import Config
from tools import config_reference
from tools.config_values import sections_in


def settings_under(section):
    for name, field in section.model_fields.items():
        yield section, name
        for inner in sections_in(field.annotation):
            yield from settings_under(inner)


def test_the_config_reference_is_the_generated_one():
    is_current = config_reference.PAGE.read_text(encoding="utf-8") == config_reference.render()
    assert is_current, f"docs/configuration.md is out of date: run `{config_reference.COMMAND}`"


def test_every_setting_and_section_is_described():
    listed = [setting for part in config_reference.all_parts() for setting in part.settings]
    bare = [f"{one.owner.__name__}.{one.name}" for one in listed if not one.description]
    bare += sorted({section.__name__ for section, _ in settings_under(Config) if not section.__doc__})
    assert not bare, f"Put a docstring under each of: {', '.join(bare)}"


def test_the_config_reference_has_a_row_for_every_setting():
    listed = [setting for part in config_reference.all_parts() for setting in part.settings]
    for section, name in settings_under(Config):
        rows = [one for one in listed if one.name == name and issubclass(section, tuple(one.holders))]
        assert len(rows) == 1, f"{section.__name__}.{name} has {len(rows)} rows"
        assert rows[0].is_unkeyed or name not in section.UNKEYED, f"{section.__name__}.{name} lacks its †"
