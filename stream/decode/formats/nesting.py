"""The limit on JSON nesting. A parser's own limit varies with the interpreter and stack size."""

import numpy as np

MAX_NESTING_DEPTH = 1000
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'[]{}"'))
_DEPTH_CHANGES = np.zeros(256, np.int8)
_DEPTH_CHANGES[list(b"[{")], _DEPTH_CHANGES[list(b"]}")] = 1, -1


def exceeds_nesting_limit(document: bytes) -> bool:
    """Return whether `document` has more than MAX_NESTING_DEPTH levels of objects and arrays."""
    if len(document) <= MAX_NESTING_DEPTH:
        return False
    if b"\\" in document:
        document = document.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = document.translate(None, _NON_STRUCTURAL_BYTES)
    # Removing adjacent quotes does not change which brackets are inside a string.
    if len(structure := structure.replace(b'""', b"")) <= MAX_NESTING_DEPTH:
        return False
    characters = np.frombuffer(structure, np.uint8)
    is_in_string = np.logical_xor.accumulate(characters == ord('"'))
    depths = _DEPTH_CHANGES[characters[~is_in_string]].cumsum(dtype=np.int32)
    return bool(depths.max(initial=0) > MAX_NESTING_DEPTH)
