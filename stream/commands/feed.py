"""`ripplewalk feed`: produce a file's edges to the topic."""

from itertools import chain, islice
from typing import Annotated

import typer

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.commands.options import ColumnsOption, CommonOptions, exit_if_rejected
from ripplewalk.stream.support.terminal import format_count, show_progress


def feed_edges(
    common: CommonOptions,
    file: Annotated[str, typer.Argument(help="An edge file, a directory of them, or - for stdin.")],
    rate: Annotated[
        float | None, typer.Option(metavar="N", help="Edges per second. Default: unlimited.")
    ] = None,
    pack: Annotated[int, typer.Option(metavar="N", help="Edges per record.")] = 1,
    columns: ColumnsOption = None,
) -> None:
    """Produce a file's edges to the first of kafka.topics."""
    from ripplewalk.stream.decode.encoder import Encoder, get_feed_settings
    from ripplewalk.stream.decode.formats.entries import MAX_ENTRIES_PER_RECORD
    from ripplewalk.stream.files.edges import read_edges
    from ripplewalk.stream.kafka.producer.feeder import EventProducer
    from ripplewalk.stream.support.reject_log import RejectLog

    if not file:  # probably an unset shell variable; "" would read the working directory
        raise UsageError("FILE is empty: specify a file, a directory or - for stdin")
    if rate is not None and not 0.001 <= rate <= 1e9:
        raise UsageError("--rate: expected from 0.001 to 1e9 edges per second")
    if not 1 <= pack <= MAX_ENTRIES_PER_RECORD:
        raise UsageError(f"--pack: expected from 1 to {MAX_ENTRIES_PER_RECORD:,} edges")
    settings = common.load_settings()
    encoder = Encoder(settings.input, settings.kafka.topics[0])
    mapping = get_feed_settings(settings.input, settings.kafka.topics[0])
    batches = read_edges(file, mapping, settings.graph, columns)
    first_batch = list(islice(batches, 1))  # fail on an unreadable file before creating the topic
    rejects = RejectLog("line")
    with (
        EventProducer(settings.kafka, encoder, settings.graph.directed, pack, rate) as feeder,
        show_progress("feeding", "edges") as report,
    ):
        for batch in chain(first_batch, batches):
            rejects.log_rejects(batch)
            feeder.send_events(batch.events, report)
            if not batch.events:  # the input pipe is idle, so flush the buffered records
                feeder.flush()
        feeder.flush()
    edges, records = (
        format_count(feeder.delivered_count, "edge"),
        format_count(feeder.record_count, "record"),
    )
    print(f"sent {edges} in {records} to topic {feeder.topic}")
    exit_if_rejected(rejects.count, "lines were rejected, and not sent")
