"""The one way in which tests reach behind the public names."""

from lightning_wandb_xla.session.registry import registry


def session_of(logger):
    return logger._session


def end_all_sessions():
    for session in registry.active:
        session.finish()
        session.detach()
