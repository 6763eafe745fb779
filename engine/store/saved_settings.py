"""Saves a state's training settings, so that later changes to the defaults do not affect it."""

import json
import logging
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import groupby
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.engine.store.schema import Origin

log = logging.getLogger(__name__)


# These settings affect only one run, not the meaning of the vectors, so they are not saved.
_UNSAVED_SETTINGS: dict[str, Any] = {
    "threads": True,
    "graph": {"expire_after", "ignore_ids"},
    "cluster": {"address"},
}
_REBUILD_HINT = "`ripplewalk rebuild NEWDIR` trains a new state from its graph with the new value"
_FIXED = {  # settings that an existing state cannot change, each with advice for the user
    "dimensions": _REBUILD_HINT,
    "deepwalk.objective": _REBUILD_HINT,
    "cluster.shards": _REBUILD_HINT,
    "graph.directed": "to change it, ingest the edges into a new state",
}


def serialize_settings(settings: EngineSettings) -> dict[str, Any]:
    return settings.model_dump(
        mode="json", include=set(EngineSettings.model_fields), exclude=_UNSAVED_SETTINGS
    )


def merge_saved_settings[Settings: EngineSettings](
    settings: Settings, saved: dict[str, Any], directory: Path, retrain: bool
) -> Settings:
    """Fill unset `settings` from `saved`, and reject a change that the state cannot support."""
    stored = EngineSettings.model_validate(saved)
    merged = _fill_unset_fields(settings, stored, saved)
    merged.require_shardable_settings()
    saved_values = dict(_flatten_settings(serialize_settings(stored)))
    for key, value in _flatten_settings(serialize_settings(merged)):
        if saved_values[key] == value:
            continue
        old, new = json.dumps(saved_values[key]), json.dumps(value)
        is_unused = key.startswith("deepwalk.") and "deepwalk" not in saved["models"]
        if key in _FIXED and not is_unused and not (retrain and _FIXED[key] is _REBUILD_HINT):
            raise UsageError(
                f"{key} is {new}, but the state in {directory} was created with {old}. "
                f"Leave {key} unset to resume; {_FIXED[key]}"
            )
        log.info("setting %s changes from %s to %s", key, old, new)
    if not retrain and (dropped := set(saved["models"]) - set(merged.models)):
        log.warning("dropping the vectors of disabled models: %s", ", ".join(sorted(dropped)))
    return merged


def update_origin(
    origin: Origin, settings: EngineSettings, read_training_state: Callable[[], dict[str, Any]]
) -> None:
    """Save `settings` in `origin`, and record each replaced value that has trained its vectors."""
    previous = EngineSettings.model_validate(origin.settings)
    previous_values = dict(_flatten_settings(serialize_settings(previous)))
    retained_models = set(previous.models) & set(settings.models)
    origin.settings = serialize_settings(settings)
    for key, value in _flatten_settings(origin.settings):
        if not any(_is_training_setting(key, model) for model in retained_models):
            origin.setting_history.pop(key, None)
        elif value != previous_values[key]:
            round_count = int(read_training_state().get("counts", (0, 0))[1])
            history = origin.setting_history.get(key, [])
            if round_count > (history[-1][1] if history else 0):
                history = [*history, (previous_values[key], round_count)]
                origin.setting_history[key] = history
            if other_values := [json.dumps(old) for old, _ in history if old != value]:
                log.warning(
                    "%s is now %s, but the stored vectors were trained with %s. The new value "
                    "applies only to further training; %s",
                    key,
                    json.dumps(value),
                    " and ".join(dict.fromkeys(other_values)),
                    _REBUILD_HINT,
                )


def describe_training(origin: Origin) -> dict[str, Any]:
    """Return the manifest's `settings`, with which the vectors were first trained, and its
    `changed_settings`: by dotted key, the values that have applied since, the current one last."""
    settings, changed_settings = deepcopy(origin.settings), {}
    for key, history in origin.setting_history.items():
        section_name, _, name = key.rpartition(".")
        section = settings[section_name] if section_name else settings
        values = [*(value for value, _ in history), section[name]]
        section[name], *later_values = (value for value, _ in groupby(values))
        if later_values:
            changed_settings[key] = later_values
    return {"settings": settings, "changed_settings": changed_settings}


def _is_training_setting(key: str, model: str) -> bool:
    """Whether `key` can change in an existing state, and affects how `model` is trained."""
    if key in _FIXED or key in ("models", "graph.repeats"):
        return False
    section_name = key.partition(".")[0]
    return section_name not in ("deepwalk", "line") or model.startswith(section_name)


def _fill_unset_fields(requested: Any, stored: BaseModel, saved: dict[str, Any]) -> Any:
    update = {}
    for name in saved:
        value = getattr(stored, name)
        if isinstance(value, BaseModel):
            update[name] = _fill_unset_fields(getattr(requested, name), value, saved[name])
        elif name not in requested.model_fields_set:
            update[name] = value
    return requested.model_copy(update=update)


def _flatten_settings(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
