import numpy as np
import pytest

from ripplewalk.engine.training.queue import TrainingQueue, create_work_items

pytestmark = pytest.mark.fast


def train_items(queue, count):
    items = queue.dequeue_work(count, 0.25)
    queue.record_trained_items(len(items))
    return items


def test_queue_caps_work_and_schedules_round_robin():
    queue = TrainingQueue(np.ones(3))
    queue.enqueue_work(create_work_items([0, 0, 0, 1], [0.7, 0.7, 0.7, 0.3], 0.5))
    items = train_items(queue, 100)
    assert items["row"].tolist() == [0, 1, 0, 1, 0, 0]
    assert np.bincount(items["row"], items["amount"]) == pytest.approx([1, 0.3])
    assert items["stale"].tolist() == [0.875, 0.5, 0, 0, 0, 0]
    assert (queue.pending_count, queue.trained_sequence_number) == (0, queue.sequence_number)


def test_new_vertices_have_priority_without_starving_others():
    queue = TrainingQueue(np.array([1.0, 1, 0, 0, 0]))
    queue.enqueue_work(create_work_items(np.arange(5), 0.25, 0))
    assert train_items(queue, 5)["row"].tolist() == [2, 0, 3, 1, 4]


@pytest.mark.parametrize("initial_number", [0, 2**32 - 20])
def test_trained_sequence_number_advances_while_vertex_stays_pending(initial_number):
    queue = TrainingQueue(np.ones(1))
    queue.sequence_number = queue.trained_sequence_number = initial_number
    queue.enqueue_work(create_work_items([0], 1, 0))
    for iteration in range(1, 40):
        train_items(queue, 1)
        assert (queue.trained_sequence_number > initial_number) == (iteration >= 4)
        assert queue.sequence_number - 9 < queue.trained_sequence_number < queue.sequence_number
        queue.enqueue_work(create_work_items([0], 0.5, 0))


def test_replaying_returned_work_rebuilds_queue():
    rng, queue, replayed_queue = (
        np.random.default_rng(0),
        TrainingQueue(np.ones(50)),
        TrainingQueue(np.ones(50)),
    )
    logged_work = queue.enqueue_work(
        create_work_items(rng.integers(50, size=300), 0.3, rng.choice([0.1, 1], 300))
    )
    replayed_queue.enqueue_work(logged_work)
    assert len(logged_work) < 300
    assert replayed_queue.get_pending_work().tolist() == queue.get_pending_work().tolist()
