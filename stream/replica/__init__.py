"""A read replica, which serves queries from the change feed."""
