import itertools

import pytest

from lightning_wandb_xla.session.role import Caller, Role, role_of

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
