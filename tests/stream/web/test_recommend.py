import numpy as np
import pytest

from ripplewalk.engine.events import ERASE, Events
from ripplewalk.stream.query.space import EmbeddingSpace
from tests.stream.web.spaces import create_backend, run_server
from tests.support.engines import apply_and_train
from tests.support.purchases import GENRE_COUNT, generate_purchases

pytestmark = pytest.mark.fast


@pytest.fixture
def shop(new_engine):
    engine, space = new_engine(generate_purchases(6000), models=["deepwalk"], dimensions=32)
    with run_server(create_backend(space)) as client:
        yield engine, client


def get_recommended_ids(response):
    assert response.status_code == 200, response.text
    return [match["id"] for match in response.json()["recommended"]]


def compute_genre_fraction(ids, genre):
    return np.mean([int(id.removeprefix("item:")) % GENRE_COUNT == genre for id in ids])


def test_user_gets_unseen_items_of_same_genre_sorted_by_score(shop):
    _, client = shop
    response = client.get("/v1/recommend?id=user:3&k=5&prefix=item:")
    assert compute_genre_fraction(get_recommended_ids(response), 3) >= 0.8
    scores = [match["score"] for match in response.json()["recommended"]]
    assert scores == sorted(scores, reverse=True)

    assert all(
        id.startswith("item:") for id in get_recommended_ids(client.get("/v1/recommend?id=user:3"))
    )
    all_ids = get_recommended_ids(client.get("/v1/recommend?id=user:3&k=1000"))
    bought = client.get("/v1/neighbours?id=user:3").json()["neighbours"]
    assert bought and not {"user:3", *bought} & set(all_ids)
    assert len(all_ids) == len(shop[0].ids) - len(bought) - 1


def test_recent_ids_affect_results_and_unknown_id_gets_popular_items(shop):
    engine, client = shop
    seen = ["item:2", "item:10", "item:18"]
    session_ids = get_recommended_ids(client.post("/v1/recommend", json={"recent": seen, "k": 5}))
    assert compute_genre_fraction(session_ids, 2) >= 0.8 and not set(seen) & set(session_ids)

    apply_and_train(
        engine, Events.from_columns([f"user:{n}" for n in range(80)], ["item:hit"] * 80)
    )
    response = client.get("/v1/recommend?id=nobody&k=3")
    assert get_recommended_ids(response)[0] == "item:hit" and response.json()["unknown"] == [
        "nobody"
    ]
    assert get_recommended_ids(client.get("/v1/recommend?k=3")) == get_recommended_ids(response)


def test_exclude_and_candidates_do_not_change_scores(shop):
    _, client = shop

    def post_recommend(**options):
        return client.post("/v1/recommend", json={"id": "user:3", **options}).json()

    best = post_recommend()["recommended"]
    assert post_recommend(exclude=[best[0]["id"], "absent"], k=9)["recommended"] == best[1:]
    result = post_recommend(
        candidates=[best[4]["id"], "absent", "user:3", best[1]["id"], best[1]["id"]]
    )
    assert result["recommended"] == [best[1], best[4]] and result["unknown"] == ["absent"]
    assert post_recommend(candidates=[])["recommended"] == []


def test_erased_item_is_not_recommended(shop):
    engine, client = shop
    [best] = get_recommended_ids(client.get("/v1/recommend?id=user:3&k=1"))
    engine.apply_events(Events.from_columns([best], [best], op=ERASE))
    assert best not in get_recommended_ids(client.get("/v1/recommend?id=user:3&k=1000"))


def test_empty_graph_returns_no_results_and_missing_ranker_returns_501(new_engine):
    engine, space = new_engine()
    with run_server(create_backend(space)) as client:
        assert get_recommended_ids(client.get("/v1/recommend?id=a")) == []
    with run_server(create_backend(EmbeddingSpace("s", engine.view))) as client:
        assert client.get("/v1/recommend?id=a").status_code == 501
