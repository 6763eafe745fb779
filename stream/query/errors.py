"""The errors of QueryService. It raises UsageError for an invalid argument."""

from ripplewalk.engine.errors import RipplewalkError

NO_GRAPH_MESSAGE = "{} needs the graph, which a replica does not have: query the daemon"


class UnknownVertexError(RipplewalkError):
    """The query cannot be answered because `ids` are not in the graph."""

    def __init__(self, ids: list[str]) -> None:
        suffix = f" and {len(ids) - 5} more" if len(ids) > 5 else ""
        super().__init__(f"unknown id {', '.join(map(repr, ids[:5]))}{suffix}")
        self.ids = ids


class UntrainedVertexError(RipplewalkError):
    """The query needs the vector of a vertex that has not been trained."""


class UnsupportedQueryError(RipplewalkError):
    """The space lacks a component that the query needs, such as the graph on a replica."""
