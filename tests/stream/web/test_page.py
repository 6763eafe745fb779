"""Browser tests of the pages, in Chromium."""

import re
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from ripplewalk.engine.events import Events
from ripplewalk.stream.query.space import EmbeddingSpace, ServerStatistics
from tests.stream.web.spaces import FakeVectorView, create_backend, run_server

SCRIPT = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">"
SPECIAL_ID = "a/b?c&model=x #%41+"
IS_MAP_PAINTED_JS = """() => {
  const map = document.getElementById("map");
  return map.getContext("2d").getImageData(0, 0, map.width, map.height).data.some((v) => v);
}"""
GET_PIXELS_JS = """async () =>
  Object.fromEntries((await import("./page/map-card.js")).map.getPixelPositions())"""
# This script divides the page's polling intervals by 10.
FAST_TIMERS_JS = (
    "const wait = setTimeout; setTimeout = (run, ms, ...rest) => wait(run, ms / 10, ...rest);"
)

pytestmark = pytest.mark.needs("chromium")
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    with browser.new_context(http_credentials={"username": "", "password": "secret"}) as context:
        context.set_default_timeout(30_000)
        context.add_init_script(FAST_TIMERS_JS)
        page = context.new_page()
        page.console_errors, page.requested_urls, crashes = [], [], []
        page.on("pageerror", lambda error: crashes.append(error))
        page.on(
            "console",
            lambda message: message.type == "error" and page.console_errors.append(message.text),
        )
        page.on("request", lambda request: page.requested_urls.append(request.url))
        yield page
        assert not crashes


class TwoModels(FakeVectorView):
    """A view in which row r's vector in model n equals row r + 1's vector in model m."""

    def __init__(self, count):
        super().__init__(count)
        self.widths["n"] = self.widths["m"]

    def get_embeddings(self, model, rows):
        return self.matrix[(rows + (model == "n")) % self.row_count]


def create_replica_backend(vectors, **overrides):
    return create_backend(
        EmbeddingSpace("s", vectors), figures=lambda: ServerStatistics(role="replica"), **overrides
    )


def search_for_vertex(page, id):
    page.get_by_label("Vertex id").fill(id)
    page.get_by_role("button", name="Find").click()


def expect_selected_vertex(page, id):
    expect(page.locator("#found")).to_have_text(re.compile(f"^{re.escape(id)} was trained"))


def get_similar_ids(client, **parameters):
    return [match["id"] for match in client.get("/v1/similar", params=parameters).json()["similar"]]


def test_page_shows_statistics_map_and_neighbours_with_escaped_ids(page, new_engine):
    leaves = [f"leaf{n}" for n in range(40)]
    _, space = new_engine(Events.from_columns([SCRIPT, *leaves], [SPECIAL_ID] * 41))
    figures = ServerStatistics(
        vertices=42, lag=1234, freshness_seconds=0.25, link_auc={"deepwalk": 0.875}
    )
    figures = replace(figures, recommend_recall={"ranker": 0.25, "popularity": 0.125})
    surprise = {"src": SCRIPT, "dst": "x", "score": -1, "src_degree": 1, "dst_degree": 1}
    problems = []
    backend = create_backend(
        space, figures=lambda: figures, surprises=lambda _: [surprise], problems=lambda: problems
    )
    with run_server(backend, token="secret") as client:
        page.goto(str(client.base_url))
        expect(page.locator(".tile strong")).to_have_text(
            ["42", "\N{EN DASH}", "\N{EN DASH}", "1,234", "250 ms", "0.875", "0.250"]
        )
        expect(page.locator(".tile").last).to_contain_text("popularity: 0.125")
        page.get_by_role("button", name="Explain the figures").click()
        expect(page.locator(".meaning:visible")).to_have_count(page.locator(".tile").count())
        expect(page.locator("#map-note")).to_have_text("a sample of 42")
        assert page.evaluate(IS_MAP_PAINTED_JS)

        page.locator("#surprises").get_by_text(SCRIPT).click()
        expect_selected_vertex(page, SCRIPT)
        response = client.get("/v1/recommend", params={"id": SCRIPT}, auth=("", "secret")).json()
        recommended = page.locator("#recommended a")
        expect(recommended).to_have_count(10)
        assert recommended.all_inner_texts() == [other["id"] for other in response["recommended"]]
        page.locator("#linked").get_by_text(SPECIAL_ID).click()
        expect_selected_vertex(page, SPECIAL_ID)
        neighbours = page.locator("#linked a")
        expect(neighbours).to_have_count(30)
        first_page = neighbours.all_inner_texts()
        page.get_by_role("button", name="Next").click()
        expect(neighbours).to_have_count(11)
        assert {*first_page, *neighbours.all_inner_texts()} == {SCRIPT, *leaves}
        expect(page.get_by_role("button", name="Next")).to_be_disabled()
        assert not page.console_errors

        search_for_vertex(page, "<b>nobody</b>")
        expect(page.locator("#found")).to_have_text("unknown id '<b>nobody</b>'")
        expect(page.locator("#recommended-note")).to_have_text("popular now")
        expect(recommended).to_have_count(10)
        problems.append(SCRIPT)
        expect(page.get_by_role("alert")).to_have_text(SCRIPT)
        assert page.title() == "ripplewalk"
        assert all(url.startswith(str(client.base_url)) for url in page.requested_urls)


def test_header_describes_consumer_progress(page):
    shown = [ServerStatistics()]
    with run_server(
        create_backend(EmbeddingSpace("s", FakeVectorView(5)), figures=lambda: shown[-1])
    ) as client:
        page.goto(str(client.base_url))
        idle = ServerStatistics(lag=0, pending_vertices=0, freshness_seconds=0.02)
        for changes, expected_text in [
            ({}, "Caught up Every record is read and trained."),
            ({"pending_vertices": 3}, "Caught up A new edge is trained in about 20 ms."),
            ({"lag": 5000}, "Catching up It has 5,000 records to read."),
            ({"pending_vertices": 1, "freshness_seconds": 60}, "Catching up It has 1 vertex to"),
            ({"role": "standby"}, "Standing by"),
        ]:
            shown.append(replace(idle, **changes))
            expect(page.locator("header p")).to_contain_text(expected_text)


def test_url_preserves_selection_across_back_reload_and_restart(page):
    vectors = TwoModels(50)
    links = page.locator("#similar a")
    with run_server(create_replica_backend(vectors), token="secret") as client:
        client.auth, port = ("", "secret"), client.base_url.port
        page.goto(str(client.base_url))
        page.get_by_label("Model").select_option("n")
        page.get_by_label("Prefix of results").fill("item:")
        search_for_vertex(page, "user:0")
        expected = get_similar_ids(client, id="user:0", model="n", prefix="item:")
        expect(links).to_have_text(expected)
        links.first.click()
        expect_selected_vertex(page, expected[0])
        page.go_back()
        expect_selected_vertex(page, "user:0")
        page.reload()
        expect(links).to_have_text(expected)
        assert not any(re.search("v1/(neighbours|surprises)", url) for url in page.requested_urls)

    expect(page.locator("#state")).to_have_text("Unreachable")
    expect(page.get_by_role("alert")).to_contain_text("What is shown below is from")
    assert set(page.locator(".tile strong").all_inner_texts()) == {"\N{EN DASH}"}
    expect(page.locator("main")).to_have_css("opacity", "0.5")
    with run_server(create_replica_backend(vectors), port, token="another"):
        expect(page.locator("#state")).to_have_text("Token refused")

    spaces = [None]
    loading = create_replica_backend(
        vectors, space=lambda: spaces[-1], problems=lambda: ["loading"]
    )
    with run_server(loading, port) as client:
        expect(page.get_by_role("alert")).to_have_text("loading")
        vectors.move_to_clusters(np.array([1]), [3])
        spaces.append(EmbeddingSpace("s", vectors))
        expect(links).to_have_text(get_similar_ids(client, id="user:0", model="n", prefix="item:"))
        expect(page.get_by_label("Model")).to_have_value("n")
        expect(page.locator("main")).to_have_css("opacity", "1")


def test_model_change_aborts_pending_request(page):
    blocked_routes = []
    page.route(re.compile("v1/similar.*model=m"), lambda route: blocked_routes.append(route))
    with run_server(create_replica_backend(TwoModels(50))) as client:
        with page.expect_request("**/v1/similar*"):
            page.goto(f"{client.base_url}#id=user:0&model=m")
        with page.expect_event("requestfailed") as dropped:
            page.get_by_label("Model").select_option("n")
        assert [route.request for route in blocked_routes] == [dropped.value]
        expect(page.locator("#similar a")).to_have_text(
            get_similar_ids(client, id="user:0", model="n")
        )


def test_click_selects_tooltip_vertex_during_animation(page):
    points = [[f"user:{2 * n}", n % 5, n // 5] for n in range(25)]
    page.route("**/v1/map*", lambda route: route.fulfill(json={"points": points, "placed": []}))
    with run_server(create_replica_backend(FakeVectorView(50))) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#map-note")).to_have_text("a sample of 25")
        before, box = page.evaluate(GET_PIXELS_JS), page.locator("#map").bounding_box()
        x, y = box["x"] + before["user:0"][0], box["y"] + before["user:0"][1]
        page.mouse.move(x + 3, y)
        expect(page.get_by_role("tooltip")).to_have_text("user:0")
        points[0][0], points[1][0] = points[1][0], points[0][0]  # swap the two positions
        page.emulate_media(reduced_motion="reduce")
        while page.evaluate(GET_PIXELS_JS)["user:2"] != before["user:0"]:
            page.wait_for_event("requestfinished")
        assert page.evaluate(GET_PIXELS_JS)["user:0"] == before["user:0"]
        page.mouse.click(x + 1, y + 1)
        expect_selected_vertex(page, "user:0")


def test_map_supports_keyboard_and_refresh_preserves_focus(page):
    vectors = FakeVectorView(50)
    with run_server(create_replica_backend(vectors)) as client:
        page.goto(str(client.base_url))
        expect(page.locator("#map-note")).to_have_text("a sample of 50")
        page.get_by_role("link", name="Metrics").focus()
        page.keyboard.press("Tab")
        tip = page.get_by_role("tooltip")
        start = tip.inner_text()
        page.keyboard.press("ArrowRight")
        id = tip.inner_text()
        assert id != start
        page.keyboard.press("Enter")
        expect_selected_vertex(page, id)

        links, focused = page.locator("#similar a"), page.locator("#similar a:focus")
        other = links.nth(5).inner_text()
        links.nth(5).focus()
        row, other_row = vectors.get_rows([id, other])
        vectors.matrix[other_row] = vectors.matrix[row]
        expect(links.first).to_have_text(other)
        expect(focused).to_have_text(other)
        vectors.matrix[other_row] = -vectors.matrix[row]
        expect(links.first).not_to_have_text(other)
        expect(focused).to_have_text(links.first.inner_text())


def test_mobile_layout_shortens_ids_and_highlights_unsampled_vertex(page, monkeypatch):
    monkeypatch.setattr("ripplewalk.stream.search.projection.SAMPLE_SIZE", 20)
    vectors = FakeVectorView(50)
    for row in range(50):
        vectors.reassign_row(
            row, f"https://shop.example/catalogue/products/by-number/{row}/details"
        )
    page.set_viewport_size({"width": 360, "height": 740})
    page.emulate_media(reduced_motion="reduce")
    with run_server(create_replica_backend(vectors)) as client:
        sampled = {id for id, *_ in client.get("/v1/map").json()["points"]}
        outside = min(set(vectors.vertex_ids) - sampled)
        page.goto(str(client.base_url))
        search_for_vertex(page, outside)
        expect(page.locator("#map-note")).to_have_text("a sample of 20, and the chosen vertex")
        numbers = [id.split("/")[-2] for id in get_similar_ids(client, id=outside)]
        expect(page.locator("#similar a")).to_have_text([f"…{n}/details" for n in numbers])

        page.keyboard.press("Shift")  # after a key press, the focus matches :focus-visible
        page.locator("#map").focus()
        expect(page.get_by_role("tooltip")).to_have_text(outside)
        for arrow in ["Right", "Down", "Left", "Up"]:
            for _ in range(4):
                page.keyboard.press(f"Shift+Arrow{arrow}")
            tip, plot = (page.locator(part).bounding_box() for part in ("#tip", "#map"))
            for start, size in [("x", "width"), ("y", "height")]:
                assert 0 <= tip[start] - plot[start] <= plot[size] - tip[size] + 1
        assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_every_openapi_example_succeeds(page, new_engine):
    _, space = new_engine(Events.from_columns([SCRIPT, SPECIAL_ID, "x"], [SPECIAL_ID, "x", "y"]))
    backend = create_backend(space, surprises=lambda _: [], snapshot=dict)
    with run_server(backend, token="secret") as client:
        page.goto(str(client.base_url.join("/docs")))
        page.get_by_role("button", name="Authorize", exact=True).click()
        page.get_by_label("auth-bearer-value").fill("secret")
        page.get_by_role("button", name="Apply credentials").click()
        page.get_by_role("button", name="Close").last.click()

        paths = client.get("/openapi.json", auth=("", "secret")).json()["paths"]
        calls = page.locator(".opblock")
        expect(calls).to_have_count(sum(map(len, paths.values())))
        for call in calls.all():
            path = call.locator("[data-path]").get_attribute("data-path")
            call.locator(".opblock-summary-control").dispatch_event("click")
            call.locator('[data-code="200"]').wait_for()  # wait until the form is populated
            with page.expect_response(re.compile(path)) as response:
                call.locator("button.execute").click()
            assert response.value.status == 200, response.value.text()
            if path.startswith("/v1/"):
                assert response.value.request.headers["authorization"] == "Bearer secret"
            call.locator(".opblock-summary-control").dispatch_event("click")
        assert not page.console_errors
        assert page.title() == "ripplewalk API"
        assert all(
            url.startswith((str(client.base_url), "data:", "blob:")) for url in page.requested_urls
        )


def test_cross_origin_page_cannot_read_status_or_create_snapshot(page, tmp_path):
    snapshots = []
    backend = create_backend(
        EmbeddingSpace("s", FakeVectorView(50)), snapshot=lambda: snapshots.append(1) or {}
    )
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as other, run_server(backend) as client:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        attempt = """(url) => Promise.allSettled([
          fetch(`${url}/v1/status`),
          fetch(`${url}/v1/snapshots`, { method: "POST", mode: "no-cors" }),
        ]).then((results) => results[0].status)"""
        url = str(client.base_url).rstrip("/")
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        assert (page.evaluate(attempt, url), snapshots) == ("rejected", [])
        page.goto(url)
        assert (page.evaluate(attempt, url), snapshots) == ("fulfilled", [1])
        other.shutdown()
