"""Prints the keys, the region and the endpoint that botocore finds, as a credential process."""

import sys

# `python -c` looks in the working directory first, where a user's files could stand in for modules.
sys.path = [folder for folder in sys.path if folder]

import json  # noqa: E402
import os  # noqa: E402


def ask() -> dict[str, object]:
    import botocore.session

    session = botocore.session.Session()
    credentials = session.get_credentials()
    if credentials is None:
        return {
            "Problem": "it finds none. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "name a profile in AWS_PROFILE, or give the machine a role"
        }
    keys = credentials.get_frozen_credentials()
    expiry = getattr(credentials, "_expiry_time", None)
    # AWS's command reads this variable, and botocore does not.
    client = session.create_client("s3", region_name=os.environ.get("AWS_REGION"))
    return {
        "AccessKeyId": keys.access_key,
        "SecretAccessKey": keys.secret_key,
        "SessionToken": keys.token,
        "Expiration": expiry and expiry.isoformat(),
        "Region": client.meta.region_name,
        "Endpoint": client.meta.endpoint_url,
        "CaBundle": session.get_config_variable("ca_bundle"),
        "AddressingStyle": (client.meta.config.s3 or {}).get("addressing_style"),
    }


def explain(error: Exception) -> str:
    """Only botocore's own words are passed on, since others may quote a secret."""
    if getattr(error, "kwargs", {}).get("provider") == "custom-process":
        return "the profile's credential_process failed. Run it by hand to see why"
    if type(error).__module__.startswith("botocore") and "@" not in str(error):
        return " ".join(str(error).split())
    return f"it failed with {type(error).__name__}. Try `aws sts get-caller-identity`"


try:
    answer = ask()
except ImportError:
    answer = {"Problem": "it is not installed", "Missing": True}
except Exception as error:
    answer = {"Problem": explain(error)}
print(json.dumps(answer))
