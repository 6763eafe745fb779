"""Makes an erase give the same result in whatever order its sources are read.

An event survives an erase of one of its endpoints only if it is later than that erase: by offset
in the erase's own source, and by `Batch.get_ordering_times` in any other. An earlier event that is
read after the erase is dropped by a tombstone (`tombstones.py`). A later event that was read before
the erase is read again from Kafka (`history.py`).
"""
