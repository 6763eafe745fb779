import re
from pathlib import Path

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.config.keys import get_section_model, iter_declared_fields
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.config.settings import Settings
from tests.support import settings_reference

pytestmark = pytest.mark.fast

ROOT = Path(__file__).parents[3]
CANONICAL_YAML = "dimensions: 64\ngraph:\n  directed: true\n  ignore_ids: [张三, a b]\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_from_content(content=None, *assignments, **variables):
        if content is not None:
            data = content if isinstance(content, bytes) else content.encode()
            (tmp_path / "config.yaml").write_bytes(data)
        return load_settings(None, assignments, None, variables)

    return load_from_content


def test_flags_override_variables_and_variables_override_file(load):
    settings = load(
        "seed: 1\ndimensions: 8\nhttp: {port: 1, host: localhost}",
        "seed=3",
        RIPPLEWALK_SEED="2",
        RIPPLEWALK_HTTP__PORT="2",
        RIPPLEWALK_GRAPH_EXPIRE_AFTER="2h",
        RIPPLEWALK_DIMENSIONS="",
    )
    assert (settings.seed, settings.dimensions, settings.graph.expire_after) == (3, 8, 7200)
    assert (settings.http.port, settings.http.host) == (2, "localhost")
    assert load_settings(None, ["state=a"], Path("b"), {}).state == Path("b")


def test_engine_settings_mark_only_explicit_fields_as_set(load):
    engine_settings = load("graph:\ndeepwalk:\n  window: 5\n").get_engine_settings()
    assert engine_settings.model_dump(exclude_unset=True) == {
        "graph": {},
        "deepwalk": {"window": 5},
    }


IDS = ["007", "no", "null", "1e5", "1.50", "~", "2024-01-02", "0x1F", "NA"]


def test_strings_are_not_coerced(load):
    yaml_list = f"[{', '.join(IDS)}]"
    assert load(None, f"graph.ignore_ids={yaml_list}").graph.ignore_ids == IDS
    assert load(None, RIPPLEWALK_GRAPH__IGNORE_IDS=yaml_list).graph.ignore_ids == IDS
    assert load(f"graph:\n  ignore_ids: {yaml_list}").graph.ignore_ids == IDS
    assert load("kafka: {group: off, topics: 007}").kafka.model_dump(exclude_unset=True) == {
        "group": "off",
        "topics": ["007"],
    }


@pytest.mark.parametrize("secret", ["007", "a: b #c", "[x", "{y}", "no", "a=b"])
def test_token_is_parsed_verbatim(load, secret):
    assert load(None, RIPPLEWALK_HTTP_TOKEN=secret).http.token.get_secret_value() == secret
    assert load(None, f"http.token={secret}").http.token.get_secret_value() == secret


def test_dot_in_topic_name_is_not_a_key_separator(load):
    settings = load("kafka.topics: [app.follows]\ninput.topics:\n  app.follows: {src: user.id}")
    assert settings.input.topics["app.follows"].src == "user.id"


def test_comma_separated_lists_and_off_are_parsed(load):
    settings = load("graph: {expire_after: 1d}", "models=DeepWalk, line1", "graph.expire_after=off")
    assert settings.models == ["deepwalk", "line1"]
    assert settings.graph.expire_after is None
    assert load("", "graph.ignore_ids='a,b'").graph.ignore_ids == ["a,b"]


@pytest.mark.parametrize(
    "content",
    [
        CANONICAL_YAML.replace("\n", "\r\n").encode("utf-8-sig"),
        CANONICAL_YAML.encode("utf-16"),
        CANONICAL_YAML.replace("\n", "\r"),
        CANONICAL_YAML.replace("\n", "  \n\n"),
        CANONICAL_YAML.replace("dimensions", "Dimensions").replace("true", "TRUE"),
        CANONICAL_YAML.replace("ignore_ids", "ignore-ids"),
        "---\n" + CANONICAL_YAML,
        "graph.directed: true\n" + CANONICAL_YAML.replace("  directed: true\n", ""),
    ],
)
def test_encoding_newline_and_key_case_variants_load_identically(load, content):
    assert load(content) == load(CANONICAL_YAML) != Settings()


YAML_ALIAS_BOMB = "kafka:\n options:\n  a0: &a0 [x, x]\n" + "".join(
    f"  a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)
)
INVALID_FILES = {
    "\ndimension: 3": "config.yaml, line 2: unknown setting dimension. Did you mean dimensions?",
    "directed: true": "Did you mean graph.directed?",
    "graph:\n  directed: maybe": "config.yaml, line 2: graph.directed: should be a valid boolean",
    "graph: {expire_after: 30}": "graph.expire_after: expected a duration",
    "input: {topics: {edgs: {src: a}}}": "a mapping for edgs, which is not in kafka.topics",
    "seed: 1\nseed: 2": "line 2: duplicate key seed",
    "graph.directed: true\ngraph: {directed: false}": "line 2: duplicate key graph.directed",
    "state:": "line 1: state: expected a path",
    "graph: 3": "graph: expected a mapping of settings",
    "graph:\n\tdirected: true": "Indent with spaces",
    "dimensions:64": "space after the colon",
    "My settings\nseed: 1": "line 2: not valid YAML",
    "state: caf\xe9".encode("cp1252"): "Save it as UTF-8",
    "kafka: {options: {a: " + "[" * 5000: "nested too deeply",
    YAML_ALIAS_BOMB: "100,000 values",
    "#" * (2 << 20): "exceeds the settings file limit",
}


@pytest.mark.parametrize(("content", "message"), INVALID_FILES.items(), ids=INVALID_FILES.values())
def test_invalid_file_error_reports_cause(load, content, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        load(content)


def test_invalid_flag_or_variable_error_reports_origin(load):
    with pytest.raises(UsageError, match="--set: threads: should be greater"):
        load(None, "threads=0")
    with pytest.raises(UsageError, match="expected key=value"):
        load(None, "threads")
    with pytest.raises(UsageError, match="Did you mean RIPPLEWALK_GRAPH_DIRECTED"):
        load(None, RIPPLEWALK_GRAPH_DIRECTD="true")
    assert load(None, RIPPLEWALK_SERVICE_HOST="10.0.0.1") == Settings()


@pytest.mark.parametrize("content", ["http:\n  token: hunter2: x", "http:\n  token: [hunter2]"])
def test_error_messages_omit_secrets(load, content):
    with pytest.raises(UsageError) as exc_info:
        load(content)
    assert "line 2" in str(exc_info.value)
    assert "hunter2" not in str(exc_info.value)


@pytest.mark.parametrize("path", settings_reference.FILES)
def test_generated_reference_is_up_to_date(path):
    expected = settings_reference.FILES[path]()
    assert (ROOT / path).read_text("utf-8") == expected, "run `make settings`"


def test_every_setting_has_description():
    assert not [
        key
        for key, field in iter_declared_fields()
        if not (field.description or get_section_model(field.annotation))
    ]


def test_default_config_file_matches_defaults(load):
    default_config = (ROOT / "config.yaml").read_text("utf-8")
    assert load(default_config).model_dump() == Settings().model_dump()
    uncommented = re.sub(r"(?m)^( *)#(?=\w)", r"\1", default_config)
    assert load(uncommented).model_dump() == Settings().model_dump()
    assert load(uncommented).model_fields_set == set(Settings.model_fields)


@pytest.mark.parametrize("suffix", ["", "_HTTP", "_KAFKA", "_INPUT_TOPICS", "__HTTP"])
def test_kubernetes_service_variables_are_ignored(load, caplog, suffix):
    injected = {
        "SERVICE_HOST": "10.0.0.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_WEB_UI": "80",
        "PORT": "tcp://10.0.0.1:80",
        "PORT_80_TCP": "tcp://10.0.0.1:80",
        "PORT_80_TCP_PROTO": "tcp",
        "PORT_80_TCP_PORT": "80",
        "PORT_80_TCP_ADDR": "10.0.0.1",
    }
    variables = {f"RIPPLEWALK{suffix}_{name}": value for name, value in injected.items()}
    assert load(None, **variables) == Settings()
    assert load(None, **variables | {"RIPPLEWALK_HTTP_PORT": "9000"}).http.port == 9000
    assert not caplog.records
