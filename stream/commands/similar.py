"""`ripplewalk similar`: the exact nearest vertices, from the stored vectors."""

import json
from typing import Annotated

import typer

from ripplewalk.stream.commands.options import CommonOptions, RelationOption
from ripplewalk.stream.support.terminal import escape_control_characters


def print_similar_vertices(
    common: CommonOptions,
    vertex: Annotated[
        str, typer.Argument(metavar="ID", help="The vertex's id. Put -- before an id such as -1.")
    ],
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="The number of results.")] = 10,
    model: Annotated[
        str | None, typer.Option(metavar="NAME", help="The model. By default, the state's first.")
    ] = None,
    prefix: Annotated[str, typer.Option(help="List only ids with this prefix.")] = "",
    exclude_neighbours: Annotated[
        bool, typer.Option("--exclude-neighbours", help="Exclude the vertex's neighbours.")
    ] = False,
    relations: RelationOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """List the vertices nearest to ID, with their cosine similarity."""
    from ripplewalk.engine.store.reader import StateReader
    from ripplewalk.stream.query.errors import UntrainedVertexError
    from ripplewalk.stream.query.service import QueryService
    from ripplewalk.stream.query.stored import create_stored_space

    with StateReader.open_state(common.load_settings().state) as reader:
        if model:
            reader.require_model(model)
        try:
            result = QueryService(create_stored_space(reader)).find_similar(
                vertex,
                model=model or None,
                k=k,
                prefix=prefix,
                exclude_neighbours=exclude_neighbours or bool(relations),
                relations=relations or None,
            )
        except UntrainedVertexError as error:
            raise UntrainedVertexError(f"{error} in the stored state") from None
    if as_json:
        matches = [{"id": match.id, "score": match.score} for match in result.similar]
        print(json.dumps({"space_id": result.space_id, "model": result.model, "similar": matches}))
    else:
        for match in result.similar:
            print(f"{escape_control_characters(match.id)}\t{match.score:.4f}")
