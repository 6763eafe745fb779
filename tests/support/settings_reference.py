"""Write config.yaml and docs/settings.md from the declared settings: `make settings`."""

import textwrap
from pathlib import Path
from typing import Literal, get_args, get_origin

import yaml
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from ripplewalk.engine.settings import Duration
from ripplewalk.stream.config.keys import get_section_model, iter_declared_fields

_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}
_UNBOUNDED_THRESHOLD = 2**40

_CONFIG_HEADER = """\
# Every setting, with its default value. To change one, uncomment it.
# They are commented out because a state stores the training settings that it was created with,
# and rejects a different value for some of them. See docs/settings.md.
"""

_PAGE_HEADER = """\
# Settings

Every command reads its settings from the same sources. Each overrides those below it.

| source | example |
|---|---|
| `--state DIR` | `--state /var/lib/ripplewalk` |
| `--set key=value`, any number | `--set kafka.topics=[follows,payments]` |
| `RIPPLEWALK_*` variables, with `__` or `_` for a dot | `RIPPLEWALK_HTTP_PORT=9500` |
| `--config FILE`, or else `config.yaml` in the working directory | [config.yaml](../config.yaml) |
| the defaults | the tables below |

- An unknown key, a duplicate key or an invalid value stops the command with status 2, and the
  message names the key and where it came from. An empty variable counts as not set.
- Text stays as typed: the ids `007`, `no` and `null` need no quotes.
- A list is `[a, b]`, `a,b` or a single value. A duration has a unit: `500ms`, `90s`, `15m`,
  `12h`, `30d`, `2w`. `null` unsets an optional setting, as does `off` where it is not text.
- Relative paths are resolved against the working directory.
- The file is UTF-8, or UTF-16 with a byte-order mark, of at most 1 MiB and 100,000 values.
- A state saves its training settings: see [saved settings](state.md#saved-settings).

`make settings` writes this page and `config.yaml` from the declarations in the code.
"""


def render_config_file() -> str:
    lines = [_CONFIG_HEADER.rstrip()]
    for key, field in iter_declared_fields():
        indent = "  " * (len(key) - 1)
        if len(key) == 1:
            lines.append("")
        comment = f"{indent}## "
        lines += textwrap.wrap(
            _format_description(field), 100, initial_indent=comment, subsequent_indent=comment
        )
        if get_section_model(field.annotation):
            lines.append(f"{indent}{key[-1]}:")
        else:
            lines.append(f"{indent}#{key[-1]}: {_format_default(field)}")
    return "\n".join(lines) + "\n"


def render_reference_page() -> str:
    tables: dict[str, list[str]] = {}
    for key, field in iter_declared_fields():
        if get_section_model(field.annotation):
            continue
        cells = (
            f"`{'.'.join(key)}`",
            f"`{_format_default(field)}`",
            _format_description(field).replace("|", "\\|"),
        )
        title = f"`{key[0]}`" if len(key) > 1 else "General"
        tables.setdefault(title, []).append(f"| {' | '.join(cells)} |\n")
    return _PAGE_HEADER + "".join(
        f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n{''.join(rows)}"
        for title, rows in tables.items()
    )


def _format_description(field: FieldInfo) -> str:
    return " ".join([*(field.description or "").split(), *_format_constraints(field)])


def _format_constraints(field: FieldInfo) -> list[str]:
    """Return a sentence with the allowed values or range of `field`, if it declares any."""
    if get_origin(field.annotation) is Literal:
        return [f"One of {', '.join(get_args(field.annotation))}."]
    bounds = [
        f"{label} {getattr(constraint, name):,}"
        for name, label in _BOUNDS.items()
        for constraint in field.metadata
        if getattr(constraint, name, _UNBOUNDED_THRESHOLD) < _UNBOUNDED_THRESHOLD
        and not _is_duration(field)
    ]
    return [f"{' and '.join(bounds).capitalize()}."] if bounds else []


def _is_duration(field: FieldInfo) -> bool:
    return get_args(Duration)[1] in field.metadata


def _format_default(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    if _is_duration(field):
        return f"{value:g}s"
    yaml_list = yaml.safe_dump([to_jsonable_python(value)], default_flow_style=True, width=1000)
    return yaml_list.strip()[1:-1]


FILES = {Path("config.yaml"): render_config_file, Path("docs/settings.md"): render_reference_page}

if __name__ == "__main__":
    for path, render in FILES.items():
        path.write_text(render(), encoding="utf-8")
