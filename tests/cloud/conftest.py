"""moto on loopback in AWS's place. No test here can reach a real account or a made-up address."""

import itertools
import os
from types import SimpleNamespace

import boto3
import pytest
from botocore.exceptions import ClientError
from moto.server import ThreadedMotoServer

from trainmark.cli.main import app
from trainmark.launchers import aws
from trainmark.launchers.ec2 import inventory

REGION = "eu-west-1"


@pytest.fixture(scope="session")
def moto_url():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MOTO_EC2_LOAD_DEFAULT_AMIS", "false")
        server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
        server.start()
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        server.stop()


@pytest.fixture(scope="session")
def boto_session():
    """One for all, since each takes long to load EC2's description."""
    return boto3.Session("dummy", "dummy", region_name=REGION)


@pytest.fixture(autouse=True)
def dummy_account(moto_url, monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith("AWS_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    for name, value in {
        "AWS_ENDPOINT_URL": moto_url,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(inventory, "POLL_SECONDS", 0.01)


@pytest.fixture
def account(dummy_account, request, monkeypatch):
    """Its `requests` are those sent; `faults` names what an operation raises the next times."""
    session, requests, faults = request.getfixturevalue("boto_session"), [], {}

    def intercept(params, model, **_):
        requests.append((model.name, dict(params)))
        if faults.get(model.name):
            fault = faults[model.name].pop(0)
            if not isinstance(fault, tuple):
                raise fault
            error = {"Code": fault[1], "Message": "as the test says"}
            response = {"Error": error, "ResponseMetadata": {"HTTPStatusCode": fault[0]}}
            raise ClientError(response, model.name)

    def sent(operation):
        return [params for name, params in requests if name == operation]

    def order():
        return [name for name, _ in requests]

    monkeypatch.setattr(aws, "session", lambda: session)
    session.events.register("provide-client-params", intercept)
    yield SimpleNamespace(client=aws.client, sent=sent, order=order, faults=faults)
    session.events.unregister("provide-client-params", intercept)


@pytest.fixture
def bucket(account):
    name, place = f"runs-{os.urandom(4).hex()}", {"LocationConstraint": "eu-west-1"}
    account.client("s3").create_bucket(Bucket=name, CreateBucketConfiguration=place)
    return name


@pytest.fixture
def ec2(account, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache 100%"))
    monkeypatch.delenv("TRAINMARK_CACHE")
    addresses = (f"127.0.0.{number}" for number in itertools.count(1))
    monkeypatch.setattr(
        "moto.ec2.models.elastic_network_interfaces.random_public_ip", addresses.__next__
    )
    client = account.client("ec2")
    yield client
    account.faults.clear()
    inventory.remove(inventory.find_instance_groups(client))


@pytest.fixture
def ami(ec2):
    disk = {"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 8}}
    name = f"ubuntu-{os.urandom(4).hex()}"
    return ec2.register_image(Name=name, RootDeviceName="/dev/sda1", BlockDeviceMappings=[disk])[
        "ImageId"
    ]


@pytest.fixture
def ssh(monkeypatch, tmp_path):
    """A stand-in that connects to nothing. It fails with the text of the file that this gives."""
    (folder := tmp_path / "bin").mkdir()
    refusal = folder / "refusal"
    (folder / "ssh").write_text(f"#!/bin/sh\n! cat '{refusal}' >&2 2>/dev/null\n")
    (folder / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return refusal


@pytest.fixture
def trainmark_cli(capsys):
    def run(*arguments):
        capsys.readouterr()
        command, bound, _ = app.parse_args(list(map(str, arguments)), exit_on_error=False)
        status = command(*bound.args, **bound.kwargs)
        return SimpleNamespace(status=status, out=(seen := capsys.readouterr()).out, err=seen.err)

    return run
