"""Edge tables, from a file or in memory: their columns and the conversion of their values."""
