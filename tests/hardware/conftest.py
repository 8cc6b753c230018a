import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from trainmark.timing.communicator import Communicator


def pytest_configure(config):
    """Before Numba is imported. Tests and workers then compile each kernel once between them."""
    os.environ["NUMBA_CACHE_DIR"] = str(config.cache.mkdir("numba"))
    os.environ["NUMBA_NUM_THREADS"] = "1"


@pytest.fixture(autouse=True)
def peak_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINMARK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "peaks"


class ThreadCommunicator(Communicator):
    """Ranks as threads, of which one runs at a time."""

    def __init__(self, rank, board, barrier, turn):
        self.rank, self.size = rank, len(board)
        self._board, self._barrier, self._turn = board, barrier, turn

    def exchange(self, value):
        self._board[self.rank] = value
        self._turn.release()
        try:
            self._barrier.wait()
            values = list(self._board)
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return values

    def sum(self, value):
        return sum(self.exchange(value))

    def swap(self, outgoing, parts):
        sent = self.exchange({rank: outgoing[part] for rank, part in parts.items()})
        return np.concatenate([sent[rank][self.rank] for rank in parts])


@pytest.fixture
def on_ranks():
    """Call `work(communicator)` on so many ranks, and give their answers."""

    def on_ranks(count, work):
        board, barrier, turn = (
            [None] * count,
            threading.Barrier(count, timeout=120),
            threading.Lock(),
        )

        def run_rank(rank):
            with turn:
                return work(ThreadCommunicator(rank, board, barrier, turn))

        with ThreadPoolExecutor(count) as pool:
            return list(pool.map(run_rank, range(count)))

    return on_ranks
