"""Tests of OAUTHBEARER and MSK IAM authentication against a loopback token server and gateway."""

import base64
import json
import ssl
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.kafka.auth import oauth, sasl
from ripplewalk.stream.kafka.clients import ClusterMonitor, make_consumer
from ripplewalk.stream.kafka.options import resolve_options
from ripplewalk.stream.kafka.settings import KafkaSettings
from tests.stream.kafka.gateway import Gateway, create_certificate
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.support.processes import wait_until

SECRET = "hunter2:+é"
OAUTH = {"security_protocol": "SASL_PLAINTEXT", "sasl_mechanism": "OAUTHBEARER"}
MSK = {"security_protocol": "SASL_SSL", "sasl_mechanism": "AWS_MSK_IAM"}


@pytest.fixture(autouse=True)
def _restrict_to_loopback(monkeypatch, tmp_path):
    """Prevent botocore from querying a cloud metadata address, and requests from using a proxy."""
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ACCESS_KEY_ID": "test-key",
        "AWS_SECRET_ACCESS_KEY": "test-secret",
        "AWS_DEFAULT_REGION": "eu-west-1",
        "AWS_CONFIG_FILE": str(tmp_path / "absent"),
        "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "absent"),
        "no_proxy": "*",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("AWS_PROFILE", raising=False)
    oauth._get_shared_provider.cache_clear()


class TokenHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        self.server.requests.append((self.headers["Authorization"], dict(parse_qsl(form))))
        grant = {"access_token": f"token-{len(self.server.requests)}", "expires_in": "1000"}
        status, body = self.server.response or (200, json.dumps(grant))
        self.send_response(status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(body.encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def run_token_server(tls=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), TokenHandler) as server:
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.response = [], None
        server.options = OAUTH | {
            "sasl_oauth_token_url": f"http{'s' * bool(tls)}://127.0.0.1:{server.server_port}/token",
            "sasl_oauth_client_id": "my app",
            "sasl_oauth_client_secret": SECRET,
        }
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def tokens():
    with run_token_server() as server:
        yield server


def create_provider(options):
    return resolve_options(KafkaSettings(options=options))["sasl_oauth_token_provider"]


def encode_login(token, extensions=""):
    return f"n,,\1auth=Bearer {token}{extensions}\1\1".encode()


def test_all_clients_share_one_client_credentials_token(faulty_broker, tokens):
    options = faulty_broker.options | tokens.options
    options |= {"sasl_oauth_scope": "kafka read", "sasl_oauth_extensions": "cluster=a-1, pool=b"}
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    stored, expected = InMemoryState(), encode_login("token-1", "\1cluster=a-1\1pool=b")
    with (
        Gateway(faulty_broker, accepts=lambda message: message == expected),
        stored.open_source(faulty_broker.get_kafka_settings(options=options)) as source,
    ):
        stored.wait_until(lambda: source.epoch and stored.pairs == count_pairs(0, 5))
    basic = base64.b64encode(b"my+app:hunter2%3A%2B%C3%A9").decode()
    form = {"grant_type": "client_credentials", "scope": "kafka read"}
    assert tokens.requests == [(f"Basic {basic}", form)]


def test_consumer_reports_token_server_error_and_recovers(faulty_broker, tokens):
    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    tokens.response = (401, '{"error": "invalid_client"}')
    stored = InMemoryState()
    with Gateway(faulty_broker, accepts=lambda message: b"Bearer token-" in message):
        kafka = faulty_broker.get_kafka_settings(options=faulty_broker.options | tokens.options)
        with stored.open_source(kafka) as source:
            stored.wait_for_error("returned 401: invalid_client")
            tokens.response = None
            stored.wait_until(lambda: source.epoch and stored.pairs == count_pairs(0, 5))


def test_token_is_renewed_before_expiry_and_reused_during_an_outage(tokens, monkeypatch):
    def get_token_at(now):
        monkeypatch.setattr(oauth, "time", SimpleNamespace(time=lambda: now))
        return create_provider(tokens.options).token()

    assert [get_token_at(0), get_token_at(799), get_token_at(800)] == [
        "token-1",
        "token-1",
        "token-2",
    ]
    tokens.response = (503, "")
    assert get_token_at(1700) == get_token_at(1701) == "token-2"
    assert len(tokens.requests) == 3
    with pytest.raises(oauth.TokenError, match="returned 503"):
        get_token_at(1800)
    tokens.response = None
    assert get_token_at(1802) == "token-5"


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, "<html>", "returned no access_token"),
        (200, '{"token": "hunter2"}', "returned no access_token"),
        (200, '{"access_token": "hunter2\\u0001a=b"}', "invalid token from"),
        (302, "", "returned 302"),
        (400, json.dumps({"error": "bad", "error_description": f"not {SECRET}"}), "400: bad not"),
    ],
)
def test_invalid_response_is_reported_without_secrets(tokens, status, body, message):
    tokens.response = (status, body)
    with pytest.raises(oauth.TokenError, match=message) as raised:
        create_provider(tokens.options).token()
    assert "hunter2" not in str(raised.value)
    assert len(tokens.requests) == 1


@pytest.mark.needs("openssl")
def test_token_server_certificate_is_verified(tmp_path):
    cert, key = create_certificate(tmp_path)
    with run_token_server((cert, key)) as tokens:
        with pytest.raises(oauth.TokenError, match="CERTIFICATE_VERIFY_FAILED"):
            create_provider(tokens.options).token()
        assert (
            create_provider(tokens.options | {"sasl_oauth_cafile": str(cert)}).token() == "token-1"
        )


def test_token_file_is_reread_when_a_session_expires(faulty_broker, tmp_path):
    (file := tmp_path / "token").write_text("first\n")
    options = faulty_broker.options | OAUTH | {"sasl_oauth_token_file": str(file)}
    faulty_broker.create_topic()
    stored, logins = InMemoryState(), []
    with Gateway(faulty_broker, accepts=lambda message: not logins.append(message)) as gateway:
        gateway.session_ms = 1000
        with stored.open_source(
            faulty_broker.get_kafka_settings(options=options), dry_run=True
        ) as source:
            stored.wait_until(lambda: source.is_caught_up)
            assert set(logins) == {encode_login("first")}
            file.unlink()
            stored.wait_for_error(f"cannot read {file}")
            file.write_text("second")
            stored.wait_until(lambda: source.is_caught_up and logins[-1] == encode_login("second"))


@pytest.mark.needs("openssl")
def test_msk_iam_signs_with_the_environments_credentials(faulty_broker, tmp_path, monkeypatch):
    def validate_sasl_message(message):
        credential = json.loads(message)["x-amz-credential"]
        return credential.startswith("test-key/") and "/eu-west-1/kafka-cluster/" in credential

    faulty_broker.create_topic()
    faulty_broker.send_records(make_edges(0, 5))
    cert, key = create_certificate(tmp_path)
    with Gateway(faulty_broker, (cert, key), accepts=validate_sasl_message):
        kafka = faulty_broker.get_kafka_settings(
            options=faulty_broker.options | MSK | {"ssl_cafile": str(cert)}
        )
        assert InMemoryState().read_all(kafka, dry_run=True).pairs == count_pairs(0, 5)
        monkeypatch.setattr("botocore.session.Session.get_credentials", lambda _: None)
        with closing(make_consumer(kafka, monitor := ClusterMonitor())):
            assert "found no AWS credentials" in wait_until(monitor.get_connection_error)


CLIENT = {"sasl_oauth_client_id": "me", "sasl_oauth_client_secret": "hunter2"}
SERVER = OAUTH | CLIENT | {"sasl_oauth_token_url": "https://127.0.0.1/token"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (OAUTH | {"sasl_mechanism": "SCRAM-SHA-1"}, "expected one of AWS_MSK_IAM, GSSAPI, OAUTH"),
        (OAUTH, "needs either sasl_oauth_token_file alone, or all of"),
        (OAUTH | CLIENT, "sasl_oauth_token_url"),
        (SERVER | {"sasl_oauth_token_file": "token"}, "needs either"),
        (OAUTH | {"sasl_oauth_token_file": "absent"}, "token_file: cannot read absent"),
        (OAUTH | {"sasl_oauth_token_file": __file__}, "token_file: invalid token from"),
        (SERVER | {"sasl_oauth_token_url": "127.0.0.1/token"}, "token_url: expected https"),
        (SERVER | {"sasl_oauth_token_url": "https://me:hunter2@127.0.0.1/"}, "no password"),
        (SERVER | {"sasl_oauth_cafile": __file__}, "cafile: expected the path of a PEM"),
        (SERVER | {"sasl_oauth_extensions": "hunter2"}, "extensions: expected name=value"),
        (MSK | CLIENT, "client_id has no effect unless sasl_mechanism is OAUTHBEARER"),
        (MSK | {"security_protocol": "SASL_PLAINTEXT"}, "needs SASL_SSL"),
    ],
)
def test_invalid_options_are_rejected_at_startup(options, message):
    with pytest.raises(UsageError, match=message) as raised:
        resolve_options(KafkaSettings(options=options))
    assert "hunter2" not in str(raised.value)


def test_msk_iam_without_a_region_is_rejected(monkeypatch):
    monkeypatch.setattr("botocore.session.Session.get_config_variable", lambda *_: None)
    with pytest.raises(UsageError, match="set AWS_DEFAULT_REGION"):
        resolve_options(KafkaSettings(options=MSK))


@pytest.mark.parametrize(
    ("mechanism", "message"), [("AWS_MSK_IAM", r"\[msk\]"), ("GSSAPI", "gssapi")]
)
def test_missing_package_is_named_in_the_error(monkeypatch, mechanism, message):
    monkeypatch.setattr(sasl, "find_spec", lambda _: None)
    with pytest.raises(UsageError, match=f"pip install .*{message}"):
        resolve_options(KafkaSettings(options=MSK | {"sasl_mechanism": mechanism}))
