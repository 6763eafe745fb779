"""The snapshot format names, in a separate module so that `--help` does not import the writers."""

from typing import Literal

Format = Literal["npy", "word2vec", "word2vec-binary", "parquet"]
