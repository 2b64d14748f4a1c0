import atexit
import itertools
import os
import types
from unittest import mock

import pytest

from lightning_wandb_xla import XlaSafeWandbLogger
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.session.role import Caller, Known, Role, Surroundings, caller_of, role_of
from lightning_wandb_xla.session.state import Ender, Phase, State, Writer

EVERYTHING = dict.fromkeys(Caller._fields, True)


@pytest.mark.parametrize(
    ("facts", "role"),
    [
        ({}, Role.WRITER),
        ({**EVERYTHING, "ordinal": 0}, Role.TOO_LATE),
        ({**EVERYTHING, "ordinal": 3, "run_is_over": False}, Role.WRITER),
        ({"is_helper": True, "ordinal": 0, "is_importing_main": True}, Role.STAND_IN),
        ({"is_importing_main": True, "ordinal": 0}, Role.BUFFER),
        ({"ordinal": 0, "writer_is_elsewhere": True, "may_have_peers": True}, Role.WRITER),
        ({"ordinal": 1, "worker_created_it": True}, Role.STAND_IN),
        ({"ordinal": 1, "may_be_its_own_job": True}, Role.BUFFER),
        ({"writer_is_elsewhere": True, "worker_created_it": True, "may_have_peers": True}, Role.STAND_IN),
        ({"worker_created_it": True, "may_have_peers": True}, Role.WRITER),
        ({"may_have_peers": True}, Role.BUFFER),
    ],
)
def test_the_table(facts, role):
    assert role_of(Caller(**facts)) is role


def test_among_cores_only_ordinal_zero_ever_writes():
    names = [name for name in Caller._fields if name not in ("ordinal", "opened_it_alone")]
    for values in itertools.product([False, True], repeat=len(names)):
        facts = dict(zip(names, values, strict=True))
        writers = [ordinal for ordinal in range(3) if role_of(Caller(**facts, ordinal=ordinal)) is Role.WRITER]
        assert writers == ([] if facts["run_is_over"] or facts["is_helper"] or facts["is_importing_main"] else [0])


CORE, OTHER = Core(0, 2, 0, 0), Core(1, 2, 1, 0)
OWN = Known(was_constructed_here=True)
LAUNCHER = State(ender=Ender.THIS_PROCESS)


@pytest.mark.parametrize(
    ("state", "known", "around", "facts"),
    [
        (State(), OWN, {}, {}),
        (State(Phase.FINISHED), OWN, {"thread_core": CORE}, {"run_is_over": True}),
        (State(), OWN._replace(is_connected=True), {"process_core": OTHER}, {"opened_it_alone": True}),
        (State(), OWN._replace(is_connected=True), {"thread_core": OTHER, "lightning_rank": 0}, {"ordinal": 1}),
        (State(), Known(OTHER), {"thread_core": CORE}, {"ordinal": 0}),
        (State(), Known(OTHER), {"xla_process_core": CORE, "process_core": CORE}, {"ordinal": 1}),
        (State(), OWN, {"process_core": OTHER}, {"ordinal": 1, "may_be_its_own_job": True}),
        (State(writer=Writer.ANOTHER_PROCESS), OWN, {"process_core": OTHER}, {"ordinal": 1}),
        (State(), Known(), {"thread_core": CORE, "is_helper": True}, {"ordinal": 0, "is_helper": True}),
        (State(), OWN, {"is_importing_main": True}, {"is_importing_main": True}),
        (State(), Known(), {"is_xla_worker": True}, {"writer_is_elsewhere": True}),
        (LAUNCHER, OWN, {"has_run_note": True}, {"worker_created_it": True}),
        (State(), OWN, {"has_run_note": True}, {}),
        (State(writer=Writer.UNKNOWN), OWN, {}, {"may_have_peers": True}),
        (State(), OWN, {"lightning_rank": 3}, {"may_have_peers": True}),
    ],
)
def test_gathering_the_facts(state, known, around, facts):
    nothing = {name: None if name.endswith("core") else False for name in vars(Surroundings) if name[0] != "_"}
    answers = {name: mock.Mock(return_value=value) for name, value in (nothing | around).items()}
    assert caller_of(state, known, types.SimpleNamespace(**answers)) == Caller(**facts)


def test_asking_changes_nothing(here):
    with XlaSafeWandbLogger(eager=False) as logger:
        session, context = logger._session, logger._session._context
        context.strategy_core = CORE

        def everything():
            return context.state, set(context.joined), os.listdir(context.folder.path), atexit._ncallbacks()

        before = everything()
        assert (session.role(), session.handle(wait=True)) == (Role.WRITER, None) and everything() == before
        logger.log_metrics({"a": 1})
        assert everything() != before
