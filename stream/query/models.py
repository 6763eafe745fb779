"""The choice of a model by name, for queries and snapshots."""

from collections.abc import Collection

from ripplewalk.engine.errors import UsageError


def select_model(name: str | None, models: Collection[str]) -> str:
    """Return `name`, or the first of `models` for None. Raise UsageError for an unknown name."""
    if name is not None and name not in models:
        raise UsageError(f"unknown model {name!r}; available models: {', '.join(models)}")
    return name or next(iter(models))
