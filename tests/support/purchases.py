"""A synthetic purchase stream that depends on user preference and drifting item popularity."""

import numpy as np

from ripplewalk.engine.events import Events

GENRE_COUNT = 8


def generate_purchases(
    count: int, users: int = 400, items: int = 400, with_timestamps: bool = False
) -> Events:
    """Generate `count` purchases. A user's or item's genre is its index modulo `GENRE_COUNT`. 90%
    of purchases are in the user's genre, and the set of popular items shifts along the stream."""
    rng = np.random.default_rng(0)
    user, items_per_genre = rng.integers(users, size=count), items // GENRE_COUNT
    genre = np.where(
        rng.random(count) < 0.9, user % GENRE_COUNT, rng.integers(GENRE_COUNT, size=count)
    )
    rank = np.arange(count) * items_per_genre // count - rng.geometric(4 / items_per_genre, count)
    item = rank % items_per_genre * GENRE_COUNT + genre
    times = 1.7e9 + np.arange(count) if with_timestamps else np.nan
    return Events.from_columns([f"user:{n}" for n in user], [f"item:{n}" for n in item], time=times)
