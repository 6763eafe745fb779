"""Read the change feed as an external consumer would, without ripplewalk's code."""

import base64
import json

import numpy as np


def compact_records(records):
    """Simulate log compaction: return the last record of each key."""
    return list({(record.partition, record.key): record for record in records}.values())


def rebuild_vectors(records):
    """Return vectors by id and model, following the procedure in docs/scaling.md."""
    vectors, epochs = {}, {}
    for record in records:
        epoch = int(dict(record.headers)["epoch"])
        epochs[record.partition] = max(epoch, epochs.get(record.partition, 0))
        if epoch < epochs[record.partition] or not record.key:
            continue
        if record.value is None:
            vectors.pop(record.key.decode(), None)
        else:
            vectors[record.key.decode()] = {
                name: np.frombuffer(base64.b64decode(data), "<f4")
                for name, data in json.loads(record.value)["vectors"].items()
            }
    return vectors


def compute_cosine_distances(first, second):
    first, second = np.asarray(first, float), np.asarray(second, float)
    norm_products = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return 1 - (first * second).sum(axis=-1) / norm_products
