"""Snapshots on moto's S3 server, which listens on loopback."""

import hashlib
import itertools
import json
import os
import shutil
import time
import uuid
from contextlib import closing, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from moto.server import ThreadedMotoServer
from pyarrow.fs import FileSelector, S3FileSystem

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.engine.snapshot import object_store
from ripplewalk.engine.snapshot.object_store import S3Path
from ripplewalk.engine.snapshot.schedule import SnapshotScheduler
from ripplewalk.engine.snapshot.settings import SnapshotSettings, parse_location
from ripplewalk.engine.snapshot.sources import export_snapshot
from ripplewalk.stream.api.snapshots import load_snapshot
from ripplewalk.stream.jobs.replay import Replay
from ripplewalk.stream.support.cutoff import Cutoff
from tests.support.processes import wait_until
from tests.support.states import build_ring_edges, open_test_pipeline, write_trained_state


@pytest.fixture(scope="module")
def endpoint():
    """Start moto. Setting credentials, region and endpoint prevents lookups on other hosts."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "test")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        patch.setenv("AWS_ENDPOINT_URL", url := "http://{}:{}".format(*server.get_host_and_port()))
        yield url
        server.stop()


def compute_checksums(objects):
    return {name: f"sha256:{hashlib.sha256(data).hexdigest()}" for name, data in objects.items()}


class Bucket:
    def __init__(self, endpoint):
        self.name = uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self._store = S3FileSystem(
            endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True
        )
        self._store.create_dir(self.name)

    def put_object(self, key, data):
        with self._store.open_output_stream(f"{self.name}/{key}") as file:
            file.write(data)

    def read_objects(self, prefix):
        root = f"{self.name}/{prefix}"
        entries = self._store.get_file_info(FileSelector(root, True, recursive=True))
        return {
            entry.path.removeprefix(f"{root}/"): self._store.open_input_stream(entry.path).read()
            for entry in entries
            if entry.is_file
        }

    def read_verified_manifest(self, prefix):
        """Return the manifest, after asserting that the objects under `prefix` match it."""
        objects = self.read_objects(prefix)
        manifest = json.loads(objects.pop("manifest.json"))
        assert compute_checksums(objects) == manifest["checksums"]
        return manifest


@pytest.fixture
def bucket(endpoint):
    return Bucket(endpoint)


@pytest.fixture
def state_directory(tmp_path):
    write_trained_state(tmp_path / "state", build_ring_edges(20))
    return tmp_path / "state"


def test_export_overwrites_only_snapshot_objects(bucket, state_directory, ripplewalk):
    ripplewalk("export", f"{bucket.url}/my vectors/", "--edges")
    assert "edges.csv" in bucket.read_verified_manifest("my vectors")["checksums"]
    export_snapshot(state_directory, f"{bucket.url}/my vectors", "parquet")
    assert bucket.read_verified_manifest("my vectors")["format"] == "parquet"
    bucket.put_object("my vectors/notes.txt", b"mine")
    before = bucket.read_objects("my vectors")
    for url in (f"{bucket.url}/my vectors", bucket.url):
        with pytest.raises(UsageError, match="not part of a snapshot"):
            export_snapshot(state_directory, url)
    assert bucket.read_objects("my vectors") == before
    with pytest.raises(RipplewalkError, match="cannot write the snapshot s3://no-such-bucket/x"):
        export_snapshot(state_directory, "s3://no-such-bucket/x")


def test_load_snapshot_resolves_latest_and_version_directory(bucket, tmp_path):
    expected = write_trained_state(tmp_path / "state", build_ring_edges(20))["line"]
    with pytest.raises(UsageError, match="is not a snapshot"):
        load_snapshot(f"{bucket.url}/graph")
    bucket.put_object("graph/latest", b"today")
    for file_format in ("npy", "parquet"):  # the second export has a version directory
        export_snapshot(tmp_path / "state", f"{bucket.url}/graph/today", file_format)
        for prefix in ("graph", "graph/today"):
            embeddings = load_snapshot(f"{bucket.url}/{prefix}", "line")
            assert dict(zip(embeddings.ids, embeddings.vectors.tolist(), strict=True)) == expected


class InterceptingClient:
    """An S3 client wrapper that calls `before` with the name of each mutating method."""

    def __init__(self, store, before):
        self._store, self._before = store, before

    def __getattr__(self, name):
        if name in ("open_output_stream", "delete_file", "delete_dir"):
            self._before(name)
        return getattr(self._store, name)


def export_with_hook(before, snapshot_directory, url):
    path = S3Path(url)
    path._filesystem = InterceptingClient(path._filesystem, before)
    with path.stage_upload() as target:
        shutil.copytree(snapshot_directory, target)


@pytest.fixture
def snapshots(state_directory, tmp_path):
    """Return two local snapshots with the same file names and different contents."""
    write_trained_state(tmp_path / "other", build_ring_edges(10))
    export_snapshot(state_directory, tmp_path / "first", "parquet")
    export_snapshot(tmp_path / "other", tmp_path / "second", "parquet")
    return tmp_path / "first", tmp_path / "second"


def test_a_kill_at_any_step_leaves_a_complete_snapshot(bucket, snapshots, monkeypatch):
    export_with_hook(lambda _: None, snapshots[0], f"{bucket.url}/out")
    assert set(bucket.read_verified_manifest("out")["checksums"]) == {
        "ranker.npz",
        "vectors.parquet",
    }
    steps = []
    export_with_hook(
        lambda _: steps.append(bucket.read_objects("out")), snapshots[1], f"{bucket.url}/out"
    )
    for objects in steps:
        listed = json.loads(objects["manifest.json"])["checksums"]
        assert compute_checksums(objects).items() >= listed.items()
    for prefix, objects in (("uploading", steps[3]), ("deleting", steps[-2])):
        for name, data in objects.items():
            bucket.put_object(f"{prefix}/{name}", data)
    now = time.time
    monkeypatch.setattr(object_store, "time", SimpleNamespace(time=lambda: now() + 3601))
    for prefix in ("uploading", "deleting"):
        export_with_hook(lambda _: None, snapshots[0], f"{bucket.url}/{prefix}")
        assert bucket.read_verified_manifest(prefix)["vertices"] == 20


def test_a_concurrent_export_at_any_step_leaves_one_snapshot(bucket, snapshots):
    def interleave_export(url, step_index):
        """Run a second export before one write of the first. Return whether that write exists."""
        calls = []

        def run_second_export(name):
            calls.append(name)
            if len(calls) == step_index + 1:
                export_with_hook(lambda _: None, snapshots[1], url)

        export_with_hook(run_second_export, snapshots[0], url)
        return len(calls) > step_index

    for step_index in itertools.count():
        url = f"{bucket.url}/{step_index}"
        if not interleave_export(url, step_index):
            break
        bucket.read_verified_manifest(str(step_index))


def test_a_truncated_manifest_read_deletes_nothing(bucket, snapshots):
    for directory in snapshots:
        export_with_hook(lambda _: None, directory, f"{bucket.url}/out")
    path = S3Path(f"{bucket.url}/out")
    read = path._read_optional_object
    path._read_optional_object = lambda name: read(name)[:-5]
    path._delete_unreferenced_objects(path._read_listing())
    assert bucket.read_verified_manifest("out")["vertices"] == 10


def test_an_upload_bounds_its_queue(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(object_store, "_BLOCK_BYTES", 2)
    monkeypatch.setattr(object_store, "_MAX_QUEUED_BYTES", 4)
    (tmp_path / "data").write_bytes(bytes(10))
    path, upload = S3Path(bucket.url), Mock()
    monkeypatch.setattr(path, "_open_output_stream", lambda _: nullcontext(upload))
    path._upload_file(tmp_path / "data", "data")
    assert [call[0] for call in upload.mock_calls] == ["write", "write", "flush"] * 2 + ["write"]


@pytest.mark.parametrize("on_s3", [False, True])
def test_replay_rejects_snapshots_with_different_space_id(bucket, state_directory, tmp_path, on_s3):
    output = f"{bucket.url}/all" if on_s3 else tmp_path / "all"
    settings = SnapshotSettings(folder=output, format="parquet")

    def read_files():
        if on_s3:
            return bucket.read_objects("all")
        paths = filter(Path.is_file, output.rglob("*"))
        return {str(path.relative_to(output)): path.read_bytes() for path in paths}

    for _ in range(2):  # a resumed replay rewrites its last interval under the same names
        with (
            open_test_pipeline(state_directory) as pipeline,
            closing(SnapshotScheduler(pipeline.store, settings)) as schedule,
        ):
            schedule.write_interval_snapshot(0)
    expected = read_files()
    assert "until-19700101T000000.000Z/vectors.parquet" in expected
    with (
        open_test_pipeline(tmp_path / "new") as pipeline,
        closing(SnapshotScheduler(pipeline.store, settings)) as schedule,
    ):
        with pytest.raises(
            UsageError, match=f"this state has space_id {pipeline.store.origin.space_id}"
        ):
            pipeline.schedule = schedule
            Replay(pipeline, Cutoff(interval=86400))
        with pytest.raises(UsageError, match="space_id"):
            schedule.write_interval_snapshot(86400)
    assert read_files() == expected


@pytest.mark.parametrize("has_earlier", [False, True])
def test_aborted_upload_changes_no_objects(bucket, state_directory, has_earlier):
    if has_earlier:
        export_snapshot(state_directory, f"{bucket.url}/out", "parquet")
    before = bucket.read_objects("out")
    with (
        pytest.raises(ZeroDivisionError),
        S3Path(f"{bucket.url}/out").stage_upload(lambda: 1 / 0) as directory,
    ):
        export_snapshot(state_directory, directory)
    assert bucket.read_objects("out") == before


def test_rotation_updates_latest_and_retains_keep_snapshots(bucket, state_directory):
    foreign, killed = "20000101T000000.000Z", "20010101T000000.000Z"
    bucket.put_object(f"all/{foreign}/mine", b"")
    bucket.put_object(f"all/{killed}/_ripplewalk-partial", b'{"files": []}')
    settings = SnapshotSettings(folder=f"{bucket.url}/all", keep=2, format="parquet", every="1h")
    with (
        open_test_pipeline(state_directory) as pipeline,
        closing(SnapshotScheduler(pipeline.store, settings)) as schedule,
    ):
        schedule.write_interval_snapshot(0)
        names = []
        for _ in range(3):
            written = schedule.request_snapshot()
            wait_until(lambda: schedule.start_snapshot_if_due() or written.done())  # noqa: B023
            names.append(str(written.result()).removeprefix(f"{bucket.url}/all/"))
    objects = bucket.read_objects("all")
    kept = {foreign, "latest", "until-19700101T000000.000Z", *names[1:]}
    assert {name.partition("/")[0] for name in objects} == kept
    assert objects["latest"].decode() == names[-1]
    assert bucket.read_verified_manifest(f"all/{names[-1]}")["vertices"] == 20


@pytest.mark.parametrize("url", ["gs://b/x", "s3://key:secret@b/x", "s3://b/../x", "s3:///x"])
def test_invalid_urls_are_rejected(url):
    with pytest.raises(UsageError) as exc_info:
        parse_location(url)
    assert "secret@" not in str(exc_info.value)


@pytest.mark.parametrize(
    "option", ["tls_verify_certificates=false", "tls_ca_dir_path=/ca", "smart_defaults=standard"]
)
def test_an_unsupported_url_option_is_rejected_by_name(endpoint, option):
    path = S3Path(f"s3://bucket/key?region=us-east-1&endpoint_override={endpoint}&{option}")
    with pytest.raises(UsageError, match=f"option {option.partition('=')[0]} is unsupported"):
        path.read_bytes()
