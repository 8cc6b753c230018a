"""--upload, against moto."""

import json
import sys

import pytest

import trainmark
from trainmark import UsageError, runner
from trainmark.core.errors import RunError
from trainmark.core.events import Output
from trainmark.runner import run_spec
from trainmark.spec import make_spec
from trainmark.store import Store


@pytest.fixture
def run_interrupted(monkeypatch):
    def interrupt(request, listen, *_):
        listen(Output("worker", "so far"))
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "launch", interrupt)
    return lambda url: run_spec(make_spec("train", {"upload": url}), Store(), lambda event: None)


@pytest.mark.parametrize(("typed", "prefix"), [("", ""), ("/a b/é/", "a b/é/")])
def test_a_run_is_copied_whole_with_only_the_right_to_write(
    account, bucket, run_interrupted, store, typed, prefix
):
    account.faults["ListObjectsV2"] = [(403, "AccessDenied")]
    (result,) = run_interrupted(f"s3://{bucket}{typed}")
    s3 = account.client("s3")
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket=bucket)["Contents"]]
    assert {key: s3.get_object(Bucket=bucket, Key=key)["Body"].read() for key in keys} == {
        f"{prefix}{result.id}/{file.name}": file.read_bytes() for file in store.glob("[0-9]*/*")
    }
    assert len(keys) == 3
    assert account.sent("PutObject")[-1]["Key"].endswith("/result.json")


def test_a_failed_upload_loses_nothing(account, bucket, run_interrupted, store):
    account.faults["PutObject"] = [(403, "AccessDenied")]
    with pytest.raises(RunError, match="AccessDenied") as raised:
        run_interrupted(f"s3://{bucket}")
    (result,) = Store().results(pytest.fail)
    assert str(store / result.id) in str(raised.value)
    assert raised.value.results == [result]


@pytest.mark.parametrize("words", [["run"], ["watch", "--", "true"]])
def test_the_result_is_still_printed(
    account, bucket, run_interrupted, trainmark_cli, capsys, monkeypatch, words
):
    monkeypatch.setattr(sys, "argv", words)
    account.faults["PutObject"] = [(403, "AccessDenied")]
    with pytest.raises(RunError, match="Nothing is lost"):
        trainmark_cli(words[0], "--json", f"--upload=s3://{bucket}", *words[1:])
    assert [json.loads(capsys.readouterr().out)["id"]] == Store().ids()


@pytest.mark.parametrize("url", ["bucket/x", "s3://", "s3://Upper", "s3://key:secret@bucket"])
def test_a_bad_url_is_refused(url):
    with pytest.raises(UsageError, match="expected s3://BUCKET") as raised:
        trainmark.run(upload=url)
    assert "secret" not in str(raised.value)


def test_what_is_missing_is_named_before_the_run(monkeypatch, store):
    def refused(message):
        with pytest.raises(UsageError, match=message):
            trainmark.run(upload="s3://absent")

    refused("NoSuchBucket")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    refused("No AWS credentials")
    monkeypatch.setenv("AWS_PROFILE", "nobody")
    refused("nobody")
    monkeypatch.setitem(sys.modules, "boto3", None)
    refused(r"trainmark\[aws\]")
    assert not list(store.glob("[0-9]*"))


def test_the_points_before_a_refused_one_are_uploaded(account, bucket, monkeypatch):
    def refuse_the_second(request, *_):
        if request.plan.size == 64:
            raise UsageError("Too large.")

    monkeypatch.setattr(runner, "launch", refuse_the_second)
    with pytest.raises(UsageError, match="Too large"):
        trainmark.run("matmul", size="32,64", upload=f"s3://{bucket}", quiet=True)
    (first,) = Store().ids()
    assert account.sent("PutObject")[-1]["Key"] == f"{first}/result.json"
