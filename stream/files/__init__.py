"""Edge files and label files. Importing a reader loads pyarrow."""
