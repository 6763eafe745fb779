import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.kafka.options import resolve_options

pytestmark = pytest.mark.fast

SASL_OPTIONS = "security_protocol: sasl_ssl, sasl_mechanism: PLAIN, sasl_plain_username: me"


def load_with_overrides(*assignments, **environment):
    return load_settings(None, assignments, None, environment)


@pytest.fixture(autouse=True)
def _use_empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("secret", ["123456", "007", "p#ss: word", "True", "null", "[x", " x "])
def test_password_is_passed_verbatim_and_never_serialized(secret, tmp_path, monkeypatch):
    (tmp_path / "secret").write_bytes(f"\ufeff{secret}\r\n".encode())
    monkeypatch.setenv("PASSWORD", secret)
    for option_value in ("{file: secret}", "{env: PASSWORD}", f"'{secret}'"):
        settings = load_with_overrides(
            f"kafka.options={{{SASL_OPTIONS}, sasl_plain_password: {option_value}}}"
        )
        assert resolve_options(settings.kafka)["sasl_plain_password"] == secret
        assert "sasl" not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(
    ("text", "version"), [("[2, 3]", (2, 3)), ("2.3", (2, 3)), ("0.10", (0, 10))]
)
def test_api_version_accepts_list_or_dotted_string(text, version):
    assert (
        resolve_options(load_with_overrides(f"kafka.options.api_version={text}").kafka)[
            "api_version"
        ]
        == version
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("sasl.mechanism: PLAIN", "not an option of kafka-python. Try sasl_mechanism"),
        ("enable_auto_commit: true", "enable_auto_commit: cannot be set"),
        ("auto_offset_reset: latest", "kafka.start"),
        ("request_timeout_ms: 30s", "request_timeout_ms: expected an integer"),
        ("security_protocol: TLS", "expected PLAINTEXT, SSL"),
        ("security_protocol: SSL, ssl_cafile: absent.pem", "ssl_cafile: expected the path"),
        ("sasl_plain_password: hunter2", "no effect unless security_protocol includes SASL"),
        (SASL_OPTIONS, "also needs sasl_plain_password"),
        (f"{SASL_OPTIONS}, sasl_plain_password: {{env: NOT_SET}}", "NOT_SET is not set"),
        (f"{SASL_OPTIONS}, sasl_plain_password: {{file: absent}}", "cannot read absent"),
        (f"{SASL_OPTIONS}, sasl_plain_pasword: hunter2", "Try sasl_plain_password"),
    ],
)
def test_invalid_option_error_includes_name_but_not_value(options, expected):
    with pytest.raises(UsageError, match=expected) as raised:
        resolve_options(load_with_overrides(f"kafka.options={{{options}}}").kafka)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("assignment", "expected"),
    [
        ("start=latest", "expected earliest, a time"),
        ("start=2026-01-01", "with its zone"),
        ("start=2999-01-01T00:00Z", "in the past"),
        ("start=5000", "after the year 2000"),
        ("start={0: 7}", "TOPIC:NUMBER"),
        ("start={'edges:0': -1}", "expected earliest"),
        ("topics=[a b]", "a topic's name"),
        ("topics=[a, a]", "twice"),
        ("brokers=localhost:port", "host:port"),
        ("dead_letters=edges", "must be a separate topic"),
    ],
)
def test_invalid_setting_error_describes_expected_value(assignment, expected):
    with pytest.raises(UsageError, match=expected):
        load_with_overrides(f"kafka.{assignment}")


@pytest.mark.parametrize("text", ["2026-01-01T12:00Z", "2026-01-01 13:00+01:00", "1767268800"])
def test_start_time_accepts_iso_8601_or_unix_seconds(text):
    assert load_with_overrides(f"kafka.start={text}").kafka.start.timestamp() == 1_767_268_800
