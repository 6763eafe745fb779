import ssl

import pytest
import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.registry import RegistryUnavailable
from tests.stream.decode.registries import create_reader, serve_registry

pytestmark = pytest.mark.fast


def decode_one_record(registry, **access):
    value = registry.add_schema("edges-value", {}, "JSON") + b'{"src":1,"dst":2}'
    return create_reader(registry, access, format="json_schema")(value).events.src


def create_server_context(authority, host="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(host).configure_cert(context)
    return context


@pytest.fixture
def authority(tmp_path):
    """A CA without a key usage extension, like one created by a plain `openssl req -x509`."""
    full_ca = trustme.CA()
    original = x509.load_pem_x509_certificate(full_ca.cert_pem.bytes())
    key = serialization.load_pem_private_key(full_ca.private_key_pem.bytes(), None)
    dates = original.not_valid_before_utc, original.not_valid_after_utc
    extensions = [
        extension
        for extension in original.extensions
        if not isinstance(extension.value, x509.KeyUsage)
    ]
    builder = x509.CertificateBuilder(
        original.issuer, original.subject, key.public_key(), 1, *dates, extensions
    )
    pem = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    (tmp_path / "ca.pem").write_bytes(pem)
    return full_ca


def test_schema_replication_lag_rejects_no_record(empty_registry):
    respond, not_found_responses = empty_registry.get_response, [(404, {"error_code": 40403})] * 2
    empty_registry.get_response = lambda *request: (
        not_found_responses.pop() if not_found_responses else respond(*request)
    )
    assert decode_one_record(empty_registry) == ["1"]


def test_only_the_first_of_many_unknown_ids_is_retried(empty_registry):
    values = [number.to_bytes(5) + b"{}" for number in (7, 8, 9)]
    assert len(create_reader(empty_registry, format="json_schema")(*values).rejects) == 3
    assert [path[-1] for path, _ in empty_registry.requests] == list("77789")


def test_ca_without_key_usage_is_accepted_despite_strict_default(authority, tmp_path, monkeypatch):
    def create_strict_context(create=ssl.create_default_context, **options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
    with serve_registry(create_server_context(authority)) as registry:
        assert decode_one_record(registry, ca_file=str(tmp_path / "ca.pem")) == ["1"]


def test_certificate_chain_and_host_name_are_verified(authority, tmp_path):
    for tls in (
        create_server_context(trustme.CA()),
        create_server_context(authority, "other.example"),
    ):
        with (
            serve_registry(tls) as registry,
            pytest.raises(RegistryUnavailable, match="verify failed"),
        ):
            decode_one_record(registry, ca_file=str(tmp_path / "ca.pem"))


def test_client_certificate_with_encrypted_key_authenticates(authority, tmp_path):
    tls, client = create_server_context(authority), authority.issue_cert("client.example")
    tls.verify_mode = ssl.CERT_REQUIRED
    authority.configure_trust(tls)
    client.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    key = serialization.load_pem_private_key(client.private_key_pem.bytes(), None)
    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    encrypted = key.private_bytes(*key_format, serialization.BestAvailableEncryption(b"word"))
    (tmp_path / "key.pem").write_bytes(encrypted)
    files = {f"{name}_file": str(tmp_path / f"{name}.pem") for name in ("ca", "cert", "key")}
    with serve_registry(tls) as registry:
        assert decode_one_record(registry, **files, key_password="word") == ["1"]
        with pytest.raises(UsageError, match="key_password"):
            decode_one_record(registry, **files)
        with pytest.raises(RegistryUnavailable):
            decode_one_record(registry, ca_file=files["ca_file"])


def test_bearer_token_is_validated_and_sent(empty_registry):
    assert decode_one_record(empty_registry, token="abc") == ["1"]
    assert empty_registry.requests == [("/schemas/ids/1", "Bearer abc")]
    with pytest.raises(UsageError, match="without spaces") as raised:
        decode_one_record(empty_registry, token="top\nsecret")
    assert "secret" not in str(raised.value)


def test_token_file_is_read_for_each_request(empty_registry, tmp_path):
    path = tmp_path / "token"
    with pytest.raises(UsageError, match="token_file"):
        decode_one_record(empty_registry, token_file=str(path))
    path.write_text("old\n")
    read = create_reader(empty_registry, {"token_file": str(path)}, format="avro")
    read(bytes(6))
    path.unlink()
    with pytest.raises(RegistryUnavailable, match="token_file"):
        read(bytes(6))
    path.write_text("new\n")
    read(bytes(6))
    assert [header for _, header in empty_registry.requests[-2:]] == ["Bearer old", "Bearer new"]


def test_confluent_cloud_oauth_headers_are_sent(empty_registry):
    assert decode_one_record(
        empty_registry, token="abc", logical_cluster="lsrc-1", identity_pool="pool-2"
    )
    assert empty_registry.last_headers["target-sr-cluster"] == "lsrc-1"
    assert empty_registry.last_headers["Confluent-Identity-Pool-Id"] == "pool-2"
    with pytest.raises(ValueError, match="need token or token_file"):
        decode_one_record(empty_registry, logical_cluster="lsrc-1")
