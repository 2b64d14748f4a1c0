import atexit
import itertools
import os
import types

import pytest
from internals import session_of

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.rank import Rank
from lightning_wandb_xla.session import role
from lightning_wandb_xla.session.role import Place, Role, Writer

FIRST, OTHER = Rank(0, 2, 0, 0), Rank(1, 2, 1, 0)
FLAGS = [
    "is_over",
    "is_open",
    "is_original",
    "is_helper",
    "is_importing",
    "is_xla_worker",
    "ends_here",
    "has_run",
    "lightning_rank",
]


@pytest.fixture
def role_with(monkeypatch):
    def find(thread=None, strategy=None, xla=None, process=None, writer=Writer.THIS_PROCESS, **flags):
        has = types.SimpleNamespace(**dict.fromkeys(FLAGS, False) | flags)
        for owner, name, value in [
            (role, "thread_rank", thread),
            (role, "xla_process_rank", xla),
            (role, "process_rank", process),
            (role, "is_helper_process", has.is_helper),
            (role, "lightning_says_rank_zero", not has.lightning_rank),
            (role.process, "is_importing_main", has.is_importing),
            (role.process, "is_child", has.is_xla_worker),
            (role.xla, "is_worker", has.is_xla_worker),
        ]:
            monkeypatch.setattr(owner, name, lambda value=value: value)
        lifecycle = types.SimpleNamespace(
            is_over=has.is_over, mock=None, client=has.is_open or None, ends_here=has.ends_here
        )
        place = Place(
            lifecycle, types.SimpleNamespace(main_run=types.SimpleNamespace(is_on_this_host=lambda: has.has_run))
        )
        place.set_writer(writer), place.set_strategy_rank(strategy), place.set_logger_id(has.is_original or None)
        return place.find_role()[0]

    return find


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ({}, Role.WRITER),
        ({"is_over": True, "thread": FIRST}, Role.TOO_LATE),
        ({"is_original": True, "is_open": True, "process": OTHER}, Role.WRITER),
        ({"is_original": True, "is_open": True, "thread": OTHER}, Role.STAND_IN),
        ({"is_helper": True, "thread": FIRST, "is_importing": True}, Role.STAND_IN),
        ({"is_importing": True, "process": FIRST}, Role.BUFFER),
        ({"thread": FIRST, "strategy": OTHER, "writer": Writer.OTHER_PROCESS, "lightning_rank": 1}, Role.WRITER),
        ({"strategy": OTHER, "xla": FIRST, "process": FIRST, "ends_here": True, "has_run": True}, Role.STAND_IN),
        ({"is_original": True, "process": OTHER}, Role.BUFFER),
        ({"is_original": True, "process": OTHER, "writer": Writer.OTHER_PROCESS}, Role.STAND_IN),
        ({"writer": Writer.OTHER_PROCESS, "ends_here": True, "has_run": True}, Role.STAND_IN),
        ({"is_xla_worker": True}, Role.STAND_IN),
        ({"writer": Writer.UNKNOWN, "ends_here": True, "has_run": True}, Role.WRITER),
        ({"writer": Writer.UNKNOWN, "has_run": True}, Role.BUFFER),
        ({"lightning_rank": 3}, Role.BUFFER),
    ],
)
def test_the_table(role_with, facts, expected):
    assert role_with(**facts) is expected


def test_among_ranks_only_rank_0_ever_writes(role_with):
    for values, writer in itertools.product(itertools.product([False, True], repeat=len(FLAGS)), Writer):
        flags = dict(zip(FLAGS, values, strict=True))
        writers = [rank for rank in (FIRST, OTHER) if role_with(thread=rank, writer=writer, **flags) is Role.WRITER]
        assert writers == ([] if flags["is_over"] or flags["is_helper"] or flags["is_importing"] else [FIRST])


def test_asking_changes_nothing(here):
    with XlaSafeWandbLogger(eager=False) as logger:
        session = session_of(logger)
        session.place.set_strategy_rank(FIRST)

        def everything():
            files = os.listdir(session.job.folder.path)
            return session.lifecycle.phase, session.is_used, set(session.place.running), files, atexit._ncallbacks()

        before = everything()
        assert (session.role(), session.wait_for_info()) == (Role.WRITER, None) and everything() == before
        logger.log_metrics({"a": 1})
        assert everything() != before
