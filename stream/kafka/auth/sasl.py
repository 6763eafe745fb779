"""Validates the SASL options before any connection is opened.

kafka-python checks the mechanism only after a broker responds. It treats a configuration error as
a failed connection, and retries indefinitely.
"""

from importlib.util import find_spec
from typing import Any

from kafka.net.sasl import SASL_MECHANISMS, register_sasl_mechanism
from kafka.net.sasl.msk import SaslMechanismAwsMskIam

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.kafka.auth import oauth

_LOGIN_KEYS = ("sasl_plain_username", "sasl_plain_password")
# Maps a SASL mechanism to the package that kafka-python imports and its pip requirement.
_PACKAGES = {"AWS_MSK_IAM": ("botocore", "'ripplewalk[msk]'"), "GSSAPI": ("gssapi", "gssapi")}


def resolve_sasl_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validate `options`, and replace the OAuth keys with a token provider. Raise UsageError."""
    protocol, mechanism = options["security_protocol"], options.get("sasl_mechanism", "")
    required_keys = _LOGIN_KEYS if mechanism.startswith(("PLAIN", "SCRAM")) else ()
    if mechanism and mechanism not in SASL_MECHANISMS:
        supported = ", ".join(sorted(SASL_MECHANISMS))
        raise UsageError(f"kafka.options.sasl_mechanism: expected one of {supported}")
    if missing := [name for name in ("sasl_mechanism", *required_keys) if name not in options]:
        raise UsageError(f"kafka.options: {protocol} also needs {' and '.join(missing)}")
    if mechanism in _PACKAGES:
        package, requirement = _PACKAGES[mechanism]
        if not find_spec(package):
            raise UsageError(
                f"kafka.options.sasl_mechanism: {mechanism} needs the package {package}:"
                f" run pip install {requirement}"
            )
    oauth_options = {name: options[name] for name in oauth.OPTIONS if name in options}
    if mechanism == "OAUTHBEARER":
        client_options = {
            name: value for name, value in options.items() if name not in oauth_options
        }
        return client_options | {
            "sasl_oauth_token_provider": oauth.get_token_provider(oauth_options)
        }
    if oauth_options:
        raise UsageError(
            f"kafka.options.{min(oauth_options)} has no effect unless sasl_mechanism is OAUTHBEARER"
        )
    if mechanism == "AWS_MSK_IAM":
        _validate_msk_options(protocol)
    return options


def _validate_msk_options(protocol: str) -> None:
    """Validate `protocol` and the AWS region. Credentials are not validated, because the credential
    provider may be temporarily unavailable."""
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    if protocol != "SASL_SSL":
        raise UsageError("kafka.options.security_protocol: AWS_MSK_IAM needs SASL_SSL")
    try:
        region = Session().get_config_variable("region")
    except BotoCoreError as error:
        raise UsageError(f"kafka.options: AWS_MSK_IAM: {error}") from None
    if not region:
        raise UsageError("kafka.options: AWS_MSK_IAM needs a region: set AWS_DEFAULT_REGION")


class _MskIam(SaslMechanismAwsMskIam):
    """Converts missing AWS credentials into a KafkaError, which callers report and retry."""

    def auth_bytes(self) -> bytes:
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            return super().auth_bytes()
        except AttributeError:  # kafka-python dereferences the None that botocore returns
            raise oauth.TokenError("found no AWS credentials") from None
        except (BotoCoreError, ClientError) as error:
            raise oauth.TokenError(f"cannot get AWS credentials: {error}") from None


register_sasl_mechanism("AWS_MSK_IAM", _MskIam, overwrite=True)
