"""Text and token files, with no framework."""

import itertools
import json
import os
import signal
import subprocess
import sys
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pytest
import tokenizers
from pyarrow import parquet

from trainmark.agent.request import RunRequest
from trainmark.agent.staging import Staging, staged
from trainmark.core.errors import UsageError
from trainmark.data import PipelineOptions
from trainmark.data.text import documents
from trainmark.data.text.corpus import open_text
from trainmark.data.text.pipeline import TextPipeline
from trainmark.data.text.tokenizer import load_tokenizer
from trainmark.spec.plan import Paths, Plan
from trainmark.spec.train import TrainSpec

TEXTS = ["première ligne\nsecond", "two", "and 三"]
PACKED = [token for text in TEXTS for token in (*text.encode(), 256)]
PROSE = topics["specialnames"]


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINMARK_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder / "text"


@pytest.fixture
def bpe(tmp_path_factory):
    """Saved with truncation and padding, as many on the Hub are."""
    made, folder = tokenizers.ByteLevelBPETokenizer(), tmp_path_factory.mktemp("bpe")
    made.train_from_iterator([PROSE], 400, special_tokens=["</s>", "<stop>"], show_progress=False)
    whole = made.encode(PROSE).ids
    made.enable_truncation(5)
    made.enable_padding(length=5)
    made.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": {"content": "<stop>"}}')
    return folder, [*whole, 1]


def write(folder, files):
    for name, content in files.items():
        (path := folder / name).parent.mkdir(exist_ok=True)
        if name.endswith(".npy"):
            np.save(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else bytes(content))
    return folder


def tokens_of(path, split="train", **options):
    stream = open_text(path, split, **options).load()
    stream.read(0, found := np.empty(stream.count, np.int64))
    return found.tolist()


def batches(data, count=None, **options):
    options = PipelineOptions(**{"image_size": 1, "training": count is not None} | options)
    return list(itertools.islice(TextPipeline(data, options, -100), count))


def llmc(tokens, magic=20240520, version=1, dtype="<u2"):
    header = np.zeros(256, "<i4")
    header[:3] = magic, version, len(tokens)
    return header.tobytes() + np.array(tokens, dtype).tobytes()


def test_every_kind_of_file_gives_the_same_packed_documents(tmp_path):
    lines = [json.dumps({"id": 1, "Text": text}) for text in (*TEXTS, "", None)]
    write(tmp_path, {"a.JSONL": "\ufeff" + "\r\n\r\n".join(lines)})
    parquet.write_table(pyarrow.table({"text": [*TEXTS, None]}), tmp_path / "a.parquet")
    plain = {f"{n}.txt": "\ufeff" + text.replace("\n", "\r\n") for n, text in enumerate(TEXTS)}
    write(tmp_path / "plain", plain | {"empty.txt": "", ".hidden.txt": "no"})
    for name in ("a.JSONL", "a.parquet", "plain"):
        assert tokens_of(tmp_path / name, tokenizer="bytes") == PACKED


def test_a_long_document_is_cut_where_that_changes_no_token(tmp_path, bpe, monkeypatch):
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 500)
    write(tmp_path, {"a.txt": PROSE})
    assert max(len(piece or "") for piece in documents.pieces(tmp_path / "a.txt")) <= 500
    assert tokens_of(tmp_path, tokenizer=str(bpe[0])) == bpe[1]


def test_token_files_are_read_in_their_own_width_and_in_order(tmp_path):
    ids, wide = [5, 50_256, 0, 17, 300], [70_000, 3, 9]
    write(tmp_path / "a", {"train.bin": np.array(ids, "<u2"), "input.txt": "text"})
    files = {"x_train_1.bin": llmc(ids), "x_train_2.bin": llmc(wide, 20240801, 7, "<u4")}
    write(tmp_path / "b", files | {"x_val_0.bin": llmc([80_000, 1], 20240801, 7, "<u4")})
    write(tmp_path, {"c.npy": np.array(wide, ">i8")})
    assert [tokens_of(tmp_path / name) for name in ("a", "b", "c.npy")] == [ids, ids + wide, wide]
    assert open_text(tmp_path / "b").classes == 80_001
    assert "16-bit" in open_text(tmp_path / "a").notes[-1]
    assert tokens_of(tmp_path / "a", tokenizer="bytes") == [*b"text", 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", np.arange(70_000, dtype="<u4"), "32 or 64-bit"),
        ("a.bin", np.arange(65, dtype="<i8"), "32 or 64-bit"),
        ("a.bin", "plain text, as bytes", "8-bit"),
        ("a.bin", b"abc", "odd size"),
        ("a.bin", llmc([1, 2, 3])[:-2], "the 3 tokens that its header states"),
        ("a.bin", llmc([1, 2], magic=20240522), "not that of a file of tokens"),
        ("a.npy", np.zeros((2, 3), int), "one flat array"),
        ("a.npy", np.ones(3), "float64"),
        ("a.npy", np.array([1, -100]), "token -100"),
        ("a.npy", np.array([{}]), "Cannot read"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text":', "Line 2 .* not JSON"),
        ("a.jsonl", '{"messages": []}', "no field named text or content. It has: messages"),
        ("a.jsonl", '{"text": 3}', "type int"),
        ("a.parquet", "PAR1", "as Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        tokens_of(write(tmp_path, {name: content}), default_tokenizer="bytes")


def test_a_missing_or_useless_tokenizer_is_refused(tmp_path):
    write(tmp_path, {"a.txt": "a", "b.npy": [1], "bad.json": "{}"})
    for name, tokenizer, message in (
        ("a.txt", None, "needs a tokenizer.* or bytes"),
        ("a.txt", "./nowhere", "There is no nowhere"),
        ("a.txt", str(tmp_path / "bad.json"), "Cannot load the tokenizer"),
        ("b.npy", "bytes", "--tokenizer has no effect"),
    ):
        with pytest.raises(UsageError, match=message):
            open_text(tmp_path / name, tokenizer=tokenizer)


def test_splits_go_by_the_usual_names(tmp_path):
    names = ("train/test_1.txt", "validation-00000-of-00001.txt", "wiki.test.txt", "README.txt")
    write(tmp_path, {name: name[0] for name in names})
    found = [tokens_of(tmp_path, split, tokenizer="bytes")[0] for split in ("train", "val", "test")]
    assert bytes(found) == b"tvw"
    assert "README.txt" in open_text(tmp_path, tokenizer="bytes").notes[0]
    with pytest.raises(UsageError, match="has no train split"):
        open_text(write(tmp_path / "held", {"val.npy": [1]}))


@pytest.mark.parametrize("seed", range(8))
def test_batches_cover_the_tokens_once_and_never_train_on_the_tail(tmp_path, seed):
    rng = np.random.default_rng(seed)
    total, length, ranks = rng.integers((200, 1, 1), (400, 12, 4)).tolist()
    parts = np.split(np.arange(total), np.sort(rng.integers(total, size=3)))
    write(tmp_path, {f"{index}.npy": part for index, part in enumerate(parts)})
    cut = total - total // 10
    train = open_text(tmp_path).in_sequences(length, training=True)
    assert f"last {total - cut} of {total} tokens" in train.notes[0]

    whole = batches(train, train.size, batch_size=ranks, seed=seed)
    inputs, labels = (np.concatenate(each) for each in zip(*whole, strict=True))
    assert (labels == inputs + 1).all()
    assert sorted(inputs[: train.size].ravel()) == list(range((cut - 1) // length * length))
    assert inputs[: train.size, 0].tolist() != sorted(inputs[: train.size, 0])
    own = {"batch_size": 1, "seed": seed, "ranks": ranks, "start": 3}
    resumed = [batches(train, 1, rank=rank, **own)[0][0] for rank in range(ranks)]
    assert (np.concatenate(resumed) == whole[3][0]).all()

    held = open_text(tmp_path, "val").in_sequences(length, training=False)
    served = [batches(held, batch_size=2, rank=rank, ranks=ranks) for rank in range(ranks)]
    labels = np.concatenate([batch.labels.ravel() for batch in itertools.chain(*served)])
    assert sorted(labels[labels >= 0]) == list(range(cut + 1, total))


def test_the_cache_follows_contents_and_tokenizer(tmp_path, cache, bpe):
    write(tmp_path, {"a.txt": "one", "copy.txt": "one"})
    for name in ("a.txt", "copy.txt"):
        assert tokens_of(tmp_path / name, tokenizer="bytes") == [*b"one", 256]
    assert len([*cache.glob("tokens-*.bin")]) == 1
    assert tokens_of(tmp_path / "a.txt", tokenizer=str(bpe[0]))[-1] == 1
    write(tmp_path, {"a.txt": "two"})
    assert tokens_of(tmp_path / "a.txt", tokenizer="bytes") == [*b"two", 256]


def test_a_build_that_is_killed_is_finished_by_the_process_that_waited(tmp_path, cache):
    write(tmp_path, {"a.txt": "one"})
    script = f"""
import pathlib, time
from trainmark.data.text.corpus import open_text
def stall(what, *_):
    if what == "Tokenizing":
        print(flush=True), time.sleep(60)
open_text(pathlib.Path({str(tmp_path)!r}), tokenizer="bytes", progress=stall).load()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        assert len([*cache.glob(".*.partial")]) == 1

        def kill(*_):
            os.kill(other.pid, signal.SIGKILL)

        assert tokens_of(tmp_path, tokenizer="bytes", progress=kill) == [*b"one", 256]
    assert not [*cache.glob(".*.partial")]


@pytest.mark.parametrize("option", ["tokenizer", "model"])
def test_a_local_tokenizer_travels_to_a_host(bpe, option):
    spec = TrainSpec(data="text", **{option: "hf:" * (option == "model") + str(bpe[0])})
    request = RunRequest(benchmark="train", options={}, plan=Plan(paths=Paths.of(spec)))
    request, ours = Staging(request.plan.paths).add_files(request), load_tokenizer(str(bpe[0]))
    (bpe[0] / "tokenizer.json").unlink()
    with staged(request, None) as (plan, _):
        assert load_tokenizer(plan.paths.tokenizer).digest == ours.digest
