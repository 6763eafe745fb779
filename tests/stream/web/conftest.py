import pytest

from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.query.space import EmbeddingSpace


@pytest.fixture
def new_engine(request):
    """Return a factory that trains a real engine on event batches, and returns it and its space."""

    def create_engine(*batches, **settings):
        engine = Engine(EngineSettings(threads=1, **settings), 1 << 28)
        request.addfinalizer(engine.close)
        for events in batches:
            engine.apply_events(events)
        while engine.train_next_round():
            pass
        return engine, EmbeddingSpace("s1", engine.view, engine.view, engine.ranker.view)

    return create_engine
