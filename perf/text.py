"""Tokenizing text once, against the tokenizer's own batch call; opening it again; reading it."""

import argparse
import itertools
import json
import os
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers
from harness import print_header, print_row

from trainmark.data import PipelineOptions
from trainmark.data.text.corpus import open_text
from trainmark.data.text.pipeline import TextPipeline

BATCHES, BATCH_SIZE, LENGTH = 200, 16, 1024


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=50)
    copies = 2 * parser.parse_args().megabytes  # Python's help topics are about 0.5 MB
    texts = [*topics.values()] * copies
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TRAINMARK_CACHE"] = scratch
        file, saved = Path(scratch, "text.jsonl"), f"{scratch}/tokenizer.json"
        file.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
        trained = tokenizers.ByteLevelBPETokenizer()
        trained.train_from_iterator(topics.values(), show_progress=False)
        trained.save(saved)
        library = tokenizers.Tokenizer.from_file(saved)

        def load():
            return open_text(file, tokenizer=saved).in_sequences(LENGTH, training=True)

        (data, first), (_, again) = timed(load), timed(load)
        _, theirs = timed(lambda: [each.ids for each in library.encode_batch(texts)])
        options = PipelineOptions(batch_size=BATCH_SIZE, image_size=LENGTH, training=True)
        _, reading = timed(lambda: [*itertools.islice(TextPipeline(data, options, 0), BATCHES)])
        count = data.load().count
    print_header("Work", "Million tokens/s", "Seconds")
    for name, tokens, seconds in (
        ("First use, from `.jsonl` to the cache", count, first),
        ("`encode_batch` alone, in memory", count, theirs),
        ("Later uses", count, again),
        ("Reading batches", BATCHES * BATCH_SIZE * LENGTH, reading),
    ):
        print_row(name, f"{tokens / seconds / 1e6:,.1f}", f"{seconds:.2f}")


if __name__ == "__main__":
    main()
