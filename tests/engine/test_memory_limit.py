from contextlib import closing

import psutil
import pytest

from ripplewalk.engine.events import Events
from tests.support.engines import apply_and_train, create_test_engine

pytestmark = pytest.mark.fast


def test_memory_limit_can_equal_total_system_memory():
    with closing(create_test_engine(psutil.virtual_memory().total)) as engine:
        assert apply_and_train(engine, Events.from_columns(["a"], ["b"])).stats.edge_count == 1
