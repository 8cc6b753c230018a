"""Suites on moto's instances, whose part a local shell plays, and with --upload."""

import json

import pytest
import yaml

from trainmark import UsageError
from trainmark.launchers.ec2.inventory import find_instance_groups
from trainmark.results.comparable import pooled
from trainmark.store import Store


@pytest.fixture
def suite(trainmark_cli, ssh, tmp_path):
    ssh.with_name("ssh").write_text("#!/bin/sh\nshift $(($# - 2))\nADDRESS=$1 exec sh\n")

    def suite(runs, *flags, **more):
        document = {"defaults": {"no_monitors": True}, "runs": runs, **more}
        (file := tmp_path / "nightly.yaml").write_text(yaml.safe_dump(document))
        return trainmark_cli("suite", file, "--json", *flags)

    return suite


@pytest.fixture
def on_ec2(ami):
    return f"--ami={ami}", "--ssh-from=127.0.0.1"


def stored():
    return list(Store().results(pytest.fail))


def uploaded(account, bucket):
    s3 = account.client("s3")
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket).get("Contents", [])]
    bodies = (s3.get_object(Bucket=bucket, Key=k)["Body"] for k in keys if "result.json" in k)
    return list(map(json.load, bodies))


def test_every_run_is_uploaded_as_it_is_stored_and_resuming_mends_an_upload(suite, account, bucket):
    runs = [{"command": "true"}, {"command": "no-such-program"}]
    with pytest.raises(UsageError, match="NoSuchBucket"):
        suite(runs, "--upload=s3://absent")
    assert not stored()

    account.faults["PutObject"] = [(403, "AccessDenied")]
    assert suite(runs, f"--upload=s3://{bucket}").status == 3
    assert [each["status"] for each in uploaded(account, bucket)] == ["failed"]

    suite(runs, f"--upload=s3://{bucket}", "--resume")
    assert [each.status for each in stored()] == ["ok", "failed", "failed"]
    assert uploaded(account, bucket) == [each.to_dict() for each in stored()]


def test_instances_go_after_their_last_run_and_more_time_repeats_nothing(
    suite, on_ec2, ec2, account
):
    runs = [{"command": "true", "matrix": {"ec2": ["c5.large", "c5.xlarge"]}}]
    first = suite(runs, *on_ec2)
    assert [r["machine"]["instance_type"] for r in json.loads(first.out)] == runs[0]["matrix"][
        "ec2"
    ]
    costly = [name for name in account.order() if name in ("RunInstances", "TerminateInstances")]
    assert costly == ["RunInstances", "TerminateInstances"] * 2
    assert suite(runs, *on_ec2, "--resume", "--ec2-minutes=600").out == first.out
    assert (len(account.sent("RunInstances")), find_instance_groups(ec2)) == (2, [])


def test_a_mistake_in_a_later_run_costs_nothing(suite, on_ec2, account):
    runs = [{"command": "true"}, {"benchmark": "train", "framework": "jax", "count": 2}]
    with pytest.raises(UsageError, match=r"line \d+: .*needs --framework torch"):
        suite(runs, *on_ec2, "--ec2=c5.large")
    assert not account.sent("RunInstances")


@pytest.mark.slow
def test_further_repeats_stay_on_their_instance(suite, on_ec2, account, tmp_path):
    """The first instance's rates are 99, 112, 110, 111, 112 and so on. The second's are 200."""
    script = """
        [ $ADDRESS = 127.0.0.2 ] && echo rate 200 && exit
        echo >> "$0"; n=$(wc -l < "$0"); echo rate $((n == 1 ? 99 : 110 + n % 3))
    """
    run = {"command": ["sh", "-c", script, str(tmp_path / "count")], "pattern": "rate (.+)"}
    flags = [*on_ec2, "--ec2=c5.large", "--count=2", "--each", "--repeats=2"]
    junit = tmp_path / "junit.xml"
    done = suite([run], *flags, f"--junit={junit}", gates=[{"metric": "throughput", "min": 100}])
    assert done.status == 0, done.err
    assert 'failures="0"' in junit.read_text()
    pools = {p[0].spec["host"][0]: [len(r.repeats) for r in p] for p in pooled(stored())}
    assert pools == {"127.0.0.1": [2, 3, 5], "127.0.0.2": [2]}

    # No process on another instance may stand in for those that this one can no longer run.
    resumed = suite([run], *flags, "--resume", gates=[{"metric": "throughput", "min": 110}])
    assert (resumed.status, len(account.sent("RunInstances"))) == (3, 1)
    assert "instances of an earlier command" in resumed.err
