"""`ripplewalk recommend`: the most probable next links of a vertex, from the stored state."""

import json
import logging
from typing import Annotated

import typer

from ripplewalk.stream.commands.options import CommonOptions, RelationOption
from ripplewalk.stream.support.terminal import escape_control_characters

log = logging.getLogger(__name__)


def print_recommendations(
    common: CommonOptions,
    vertex: Annotated[
        str, typer.Argument(metavar="ID", help="The vertex's id. Put -- before an id such as -1.")
    ],
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="The number of results.")] = 10,
    prefix: Annotated[str, typer.Option(help="List only ids with this prefix.")] = "",
    relations: RelationOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the most probable next links of ID, with their scores."""
    from ripplewalk.engine.store.ranker import load_ranker
    from ripplewalk.engine.store.reader import StateReader
    from ripplewalk.stream.query.service import QueryService
    from ripplewalk.stream.query.stored import create_stored_space

    with StateReader.open_state(common.load_settings().state) as reader:
        service = QueryService(create_stored_space(reader, load_ranker(reader).view))
        result = service.recommend_links(vertex, k=k, prefix=prefix, relations=relations)
    if as_json:
        print(json.dumps(result.model_dump(include={"space_id", "recommended", "unknown"})))
        return
    if result.unknown:
        log.warning("unknown id %r: listing the most popular targets instead", vertex)
    for match in result.recommended:
        print(f"{escape_control_characters(match.id)}\t{match.score:.4f}")
