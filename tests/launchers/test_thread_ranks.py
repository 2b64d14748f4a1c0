import json
import operator
import pickle
import random
import threading

import pytest

from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.xla import threads


@pytest.fixture
def as_core(monkeypatch):
    local = threading.local()
    monkeypatch.setattr(threads, "thread_rank", lambda: getattr(local, "core", None))
    return lambda ordinal: setattr(local, "core", Rank(ordinal, 8, ordinal, 0))


def test_the_rank_acts_as_the_threads_ordinal(as_core):
    rank, seeded = threads.ThreadRank(), random.Random(0)
    names = ["eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
    names += ["lshift", "rshift", "and_", "or_", "xor"]
    for _ in range(50):
        ordinal, other = seeded.randint(1, 7), seeded.randint(1, 7)
        as_core(ordinal)
        for function in map(vars(operator).get, names):
            assert (function(rank, other), function(other, rank)) == (
                function(ordinal, other),
                function(other, ordinal),
            )
        assert [f"{rank:02d}", str(rank), range(9)[rank], {ordinal: 1}[rank]] == [
            f"0{ordinal}",
            str(ordinal),
            ordinal,
            1,
        ]
        assert json.dumps(pickle.loads(pickle.dumps(rank))) == str(ordinal)
    as_core(0)
    assert not rank and rank == rank and not isinstance(rank, int)


def test_a_thread_of_no_core_sees_the_processs_lowest_ordinal(as_core, monkeypatch):
    monkeypatch.setattr(threads, "seen_threads", {5, 4})
    assert threads.ThreadRank() == 4
