"""The logger's implementation, shared by both Lightning packages."""

import functools
import os
import sys
import types
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import wandb
from torch import nn
from typing_extensions import Self

from lightning_wandb_xla import _factories
from lightning_wandb_xla.adapter import fabric, resume, trainer  # noqa: F401 (fabric adds its patches to trainer's)
from lightning_wandb_xla.client import arguments
from lightning_wandb_xla.client import run as wandb_run
from lightning_wandb_xla.client.rows import STEP_KEY, Row
from lightning_wandb_xla.client.run import Run
from lightning_wandb_xla.job import folder
from lightning_wandb_xla.job.discovery import LoggerId
from lightning_wandb_xla.session import options, stored
from lightning_wandb_xla.session.holder import SessionHolder
from lightning_wandb_xla.session.options import LoggerOptions
from lightning_wandb_xla.session.role import Role
from lightning_wandb_xla.session.session import Session
from lightning_wandb_xla.session.stand_in import StandIn
from lightning_wandb_xla.session.start import start_session
from lightning_wandb_xla.util import nested, xla
from lightning_wandb_xla.util.log import warn
from lightning_wandb_xla.util.patch import F
from lightning_wandb_xla.util.torch import not_compiled

if TYPE_CHECKING:
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import WandbLogger as _Stock
else:
    _Stock = object

#: Arguments of ``wandb.init`` that our signature names, for LightningCLI. The stock logger takes them as ``kwargs``.
_NAMED = ("entity", "group", "job_type", "tags", "notes", "mode")


def _keeping_none(init: F) -> F:
    """Add the arguments of ``install``. Keep one that is None in ``_wandb_init``, as the stock logger does."""

    @functools.wraps(init)
    def call(logger: "LoggerMixin", *args: object, **kwargs: object) -> None:
        init(logger, *args, **(_factories.default_arguments | kwargs))
        for name in kwargs.keys() & _NAMED:
            logger._wandb_init.setdefault(name, None)

    return cast(F, call)


def _is_mocked(experiment: object) -> bool:
    """Whether a user's test has mocked wandb or the given run. A plain replacement of ``wandb.init`` shows later."""
    module = sys.modules.get("wandb")
    if module is not wandb or not isinstance(module, types.ModuleType) or hasattr(wandb.init, "mock_calls"):
        return True
    return not (experiment is None or isinstance(experiment, StandIn) or wandb_run.is_real(experiment))


def _bases_of(cls: type) -> tuple[type, type]:
    """Return our public logger and the stock one, from whichever Lightning package this class is built on."""
    ours = next(base for base in cls.__mro__ if LoggerMixin in base.__bases__)
    return ours, ours.__bases__[-1]


def _without_rank_check(method: Any) -> Callable[..., None]:
    """Return a method without its ``@rank_zero_only``, whose rank may be wrong in a process that is its own job."""
    return method.__wrapped__


def _media_method(name: str) -> Callable[..., None]:
    """Return the stock logger's method of this name, with the tensors that it is given read on every rank."""

    def method(self: "LoggerMixin", key: str, *args: object, **kwargs: object) -> None:
        read: Any = self._session.read_media(key, (args, kwargs))
        if read:
            _without_rank_check(getattr(super(LoggerMixin, self), name))(self, key, *read[0], **read[1])

    method.__name__ = name
    return not_compiled(method)


class LoggerMixin(SessionHolder, _Stock):
    def __init_subclass__(cls, **kwargs: object) -> None:
        """Take the stock logger's place behind any other subclass of it, whose ``super()`` then comes to us."""
        super().__init_subclass__(**kwargs)
        ours, stock = _bases_of(cls)
        others = [base for base in cls.__bases__ if issubclass(base, stock) and base not in (ours, stock)]
        if any(not issubclass(other, ours) for other in others):
            bases = [base for base in cls.__bases__ if base is not ours]
            bases.insert(bases.index(others[-1]) + 1, ours)
            cls.__bases__ = tuple(bases)

    @_keeping_none
    def __init__(
        self,
        name: str | int | None = None,
        save_dir: str | Path | None = ".",
        version: str | int | None = None,
        offline: bool = False,
        dir: str | Path | None = None,
        id: str | int | None = None,
        anonymous: bool | None = None,
        project: str | int | None = None,
        log_model: Literal["all"] | bool = False,
        experiment: Any = None,
        prefix: str = "",
        checkpoint_name: str | None = None,
        add_file_policy: Literal["mutable", "immutable"] = "mutable",
        *,
        entity: str | None = None,
        group: str | int | None = None,
        job_type: str | None = None,
        tags: list[str | int] | str | int | None = None,
        notes: str | None = None,
        mode: Literal["online", "offline", "disabled", "shared"] | None = None,
        eager: bool = True,
        per_core: bool = False,
        defer_metrics: bool = True,
        watch_model: Literal["gradients", "parameters", "all"] | None = None,
        watch_log_freq: int = 100,
        resume_from_checkpoint: str | Path | None = None,
        stall_timeout: float | None = None,
        health: bool | list[str] = False,
        **kwargs: Any,
    ) -> None:
        """Log one exact Weights & Biases run from any number of cores.

        Args:
            name: The run's display name.
            save_dir: Where checkpoints and wandb's files go. If it is remote, wandb's files stay local. With None,
                the Trainer's ``default_root_dir`` and ``WANDB_DIR`` decide.
            version: The run's id; the same as ``id``.
            offline: Keep the run on disk, to upload later with ``wandb sync``.
            dir: The same as ``save_dir``.
            id: The run's id. An existing run is continued.
            anonymous: Ask wandb for anonymous logging.
            project: The project. By default ``WANDB_PROJECT``, or else ``lightning_logs``.
            log_model: Upload checkpoints: ``all`` as they are saved, true at the end of a stage.
            experiment: A run to log to, which is left for you to finish.
            prefix: Put before each metric's key.
            checkpoint_name: The name of the checkpoints' artifact. By default ``model-<id>``.
            add_file_policy: Whether wandb copies a checkpoint before it uploads it (``mutable``) or not.
            entity: The user or team that owns the run.
            group: The group that the run is shown in.
            job_type: The kind of run, such as ``train``.
            tags: One tag, or a list of them.
            notes: A description of the run.
            mode: Whether wandb uploads the run, keeps it on disk or does nothing.
            eager: Create the run now. If false, the writer creates it on first use.
            per_core: Also log each core's own value, as ``per_core/<metric>/<rank>``.
            defer_metrics: On XLA, read logged tensors without stalling the step.
            watch_model: What to ``watch`` of the Trainer's model, or of each that Fabric sets up.
            watch_log_freq: The number of optimizer steps between two watched ones.
            resume_from_checkpoint: A checkpoint file or folder, whose run is continued if it exists yet.
            stall_timeout: When no step has ended for this many seconds, report which core holds the job up.
            health: Log where a step's time goes, name the lines that slow or spoil it, and keep each core's output.
                A list does the same, and ignores the findings at these places, each ``PATH`` or ``PATH:LINE``.
            **kwargs: Passed to ``wandb.init``.
        """
        health = options.as_health(health)
        options.validate(
            eager=eager,
            per_core=per_core,
            defer_metrics=defer_metrics,
            health=health,
            watch_model=watch_model,
            watch_log_freq=watch_log_freq,
            stall_timeout=stall_timeout,
            resume_from_checkpoint=resume_from_checkpoint,
        )
        if log_model not in ("all", True, False, None):
            warn(
                f"Unknown log_model={log_model!r}, so no checkpoint is uploaded. Use True for the best ones, or 'all'."
            )
        if offline and mode not in (None, "offline", "disabled"):
            raise ValueError(f"offline=True contradicts mode={mode!r}. Remove one of them.")
        if dir is not None and save_dir in (".", None):
            save_dir = dir
        named = dict(zip(_NAMED, (entity, group, job_type, tags, notes, mode), strict=True))
        if version not in (None, ""):
            id = version
        given: arguments.InitArguments = {"id": id, "project": project, **named}
        given = {**{name: value for name, value in given.items() if value is not None}, **kwargs}
        if resume_from_checkpoint is not None:
            given |= resume.named_by(resume_from_checkpoint, arguments.validate(given))
        self._watch_model, self._watch_log_freq = watch_model, watch_log_freq
        super().__init__(
            name=name,  # type: ignore[arg-type]
            save_dir=save_dir and os.path.expanduser(save_dir),  # type: ignore[arg-type]
            offline=offline,
            anonymous=anonymous,
            log_model=log_model,
            experiment=experiment,
            prefix=prefix,
            checkpoint_name=checkpoint_name,
            add_file_policy=add_file_policy,
            **given,
        )
        self._project = str(self._project)  # Lightning makes a path of it
        own = LoggerOptions(
            per_core, defer_metrics, stall_timeout=stall_timeout, health=health, log_model=bool(log_model)
        )
        self._start(own, eager, experiment)

    # The session

    def _start(self, own: LoggerOptions, eager: bool, run: Run | StandIn | None) -> None:
        if _is_mocked(run):
            return self._start_mocked(run)
        init = arguments.validate(self._wandb_init)
        if self._offline:
            init.setdefault("mode", "offline")
        self._followed = arguments.snapshot(self._wandb_init)
        self._hold(start_session(init, own, eager, run, may_retry=self._overrides("experiment")))
        _factories.turn_on()

    def _start_mocked(self, run: object) -> None:
        """Have the session pass each call to what the stock logger would take for its run."""
        stock: _Stock = object.__new__(_bases_of(type(self))[1])
        vars(stock).update(vars(self), _experiment=run)
        key = LoggerId.of_own_job(id(self)).key
        self._hold(Session(key, folder.path_for(key)))
        self._session.lifecycle.give_up(mock=lambda: stock.experiment)
        if run is not None:
            self._session.mark_used()

    def _hold(self, session: Session) -> None:
        super()._hold(session)
        # These outlast the run, since a later stage with a finished logger must still agree with the other ranks.
        trainer.patches.apply_while_alive(session)

    def _follow_arguments(self) -> None:
        """Apply what the script has changed in ``_wandb_init``, which the stock logger reads only on first use."""
        if self._session.lifecycle.is_over:
            return
        changed = arguments.changed_since(self._followed, self._wandb_init)
        if changed:
            self._followed = arguments.snapshot(self._wandb_init)
            self._session.update_init(changed, "a change to the logger's _wandb_init")

    def _follow_arguments_until_used(self) -> None:
        if not self._session.is_used and self._session.role() is not Role.STAND_IN:
            self._follow_arguments()

    def _prepare_stage(self) -> None:
        """Follow the arguments, and let a subclass create the run in its own way, as by trying again and again."""
        self._follow_arguments()
        if self._overrides("experiment") and self._session.info is None and self._session.role() is Role.WRITER:
            self.experiment  # noqa: B018

    def _overrides(self, name: str) -> bool:
        """Whether a subclass, or the script, has its own in the place of ours."""
        return name in vars(self) or getattr(type(self), name) is not getattr(LoggerMixin, name)

    def _takes_tensors(self) -> bool:
        """Whether ``log_metrics`` is our own, and so may be given tensors that have not been read."""
        return not self._overrides("log_metrics") and not self._overrides("experiment")

    def __getstate__(self) -> dict[str, object]:
        large = [name for name in stored.LARGE_ARGUMENTS if name in self._wandb_init and self._session.info]
        if self._session.info is None:
            self._follow_arguments()
        init = arguments.strip_secrets({name: value for name, value in self._wandb_init.items() if name not in large})
        return {**super().__getstate__(), "_wandb_init": init, "_followed": large, "_checkpoint_callbacks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        left_out = state.get("_followed", ())
        metadata = left_out and self._session.lifecycle.metadata()
        if metadata:
            self._wandb_init.update({name: getattr(metadata, name) for name in left_out})
        self._followed = arguments.snapshot(self._wandb_init)
        self._session.add_options(LoggerOptions(log_model=bool(self._log_model)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._session.is_active:
            self._session.leave(error)
        self.finish()

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. By default its exit code says whether the last stage failed. In a worker, only flush."""
        self._follow_arguments()
        self._session.finish(exit_code)

    # The run

    @property
    @not_compiled
    def experiment(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in that knows the run, and records nothing."""
        self._follow_arguments_until_used()
        return self._session.experiment()

    @property
    def _experiment(self) -> Any:
        """As in the stock logger: None until the run is first used, and on every rank but the writer's."""
        session = self._session
        if not session.is_used:
            return None
        run = session.experiment(create=False)
        if isinstance(run, StandIn) and not (session.lifecycle.is_over and session.info):
            return None
        return run

    @_experiment.setter
    def _experiment(self, run: Any) -> None:
        """Scripts assign another run, or None after ``wandb.finish()`` to have a new one created."""
        session = vars(self).get("_session")
        if session is None:  # the stock logger's constructor is at work
            return
        if run is not None and not session.is_mocked and run is session.experiment(create=False):
            session.experiment()
        elif wandb_run.is_real(run) and session.is_active and session.info is None and session.role() is Role.WRITER:
            session.open(adopt=run)
            session.mark_used()
        elif run is not None or session.lifecycle.is_over:
            self._start(session.options, eager=False, run=run)

    @property
    def version(self) -> str | None:
        """The run's id, once it has one."""
        if self._session.is_mocked:
            return super().version
        info = self._session.wait_for_info()
        return self._session.init.get("id") if info is None else info.id

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of ``gradients``, ``parameters`` or ``all``, every ``log_freq`` optimizer steps."""
        if self._session.is_mocked:
            return super().watch(model, log, log_freq, log_graph)
        if self._overrides("experiment"):
            self.experiment  # noqa: B018 (the stock logger would reach the run through it)
        self._session.watches().watch(model, log=log, log_freq=log_freq, log_graph=log_graph)

    # Logging

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        if isinstance(params, Namespace):
            params = vars(params)
        _without_rank_check(super().log_hyperparams)(self, arguments.plain_copy(dict(nested.resolved(params) or {})))

    @not_compiled
    def log_metrics(self, metrics: Mapping[str, object], step: int | None = None) -> None:
        session = self._session
        if session.ignores_rows():
            return
        if not session.is_used:
            self._follow_arguments_until_used()
        row = Row(self._with_prefix(metrics))
        if step is not None and not self._wandb_init.get("sync_tensorboard"):
            row.data[STEP_KEY] = step
        if self._overrides("experiment"):  # a subclass may hand out a run of its own, or wrap ours
            run = self.experiment
            if run is not session.experiment() and session.role() is Role.WRITER:
                return run.log(row.data)
        if xla.is_running():
            trainer.defer_reads([session])
        if session.options.needs_each_rank:
            row.own = row.data | self._with_prefix(trainer.own_values(metrics))
        session.log(row)

    def _with_prefix(self, metrics: Mapping[str, object]) -> dict[str, object]:
        if not self._prefix:
            return dict(metrics)
        return {f"{self._prefix}{self.LOGGER_JOIN_CHAR}{key}": value for key, value in metrics.items()}

    log_table = _media_method("log_table")
    log_text = _media_method("log_text")
    log_image = _media_method("log_image")
    log_audio = _media_method("log_audio")
    log_video = _media_method("log_video")

    # Artifacts and checkpoints

    @classmethod
    def download_artifact(  # type: ignore[override]
        cls,
        artifact: str,
        save_dir: str | Path | None = None,
        artifact_type: str | None = None,
        use_artifact: bool | None = True,
    ) -> str | None:
        """Download an artifact, and return its folder to every rank of rank 0's host that asks."""
        from lightning_wandb_xla.session import artifacts

        given = artifact, save_dir, artifact_type, use_artifact
        return artifacts.download(functools.partial(super().download_artifact, *given), *given)

    def after_save_checkpoint(self, checkpoint_callback: "ModelCheckpoint") -> None:
        if self._log_model not in ("all", True) or self._session.role() is not Role.WRITER:
            return
        if self._log_model == "all" or getattr(checkpoint_callback, "save_top_k", None) == -1:
            return self._scan_and_log_checkpoints(checkpoint_callback)
        self._checkpoint_callbacks[id(checkpoint_callback)] = checkpoint_callback
        if not self._overrides("_scan_and_log_checkpoints"):  # so that they are uploaded even if this process dies
            self._report_checkpoints(checkpoint_callback, are_due=False)

    def _report_checkpoints(self, callback: "ModelCheckpoint", are_due: bool) -> None:
        from lightning_wandb_xla.adapter import checkpoints
        from lightning_wandb_xla.log_model import UploadCheckpoints

        if self._session.writer_client() is None:
            return
        name = self._checkpoint_name or f"model-{self.version}"
        found = checkpoints.describe(callback, name, self.add_file_policy)
        source = f"{callback.state_key} {getattr(callback, 'dirpath', '')}"
        self._session.plugin(UploadCheckpoints).report(source, found, are_due)
        if are_due and found:
            # Subclasses read these, which the stock logger keeps, to learn what has been uploaded and under which name.
            self._logged_model_time.update(checkpoints.times(callback))
            self._checkpoint_name = name

    def _scan_and_log_checkpoints(self, checkpoint_callback: "ModelCheckpoint") -> None:
        if self._session.is_mocked:
            return super()._scan_and_log_checkpoints(checkpoint_callback)
        self._report_checkpoints(checkpoint_callback, are_due=True)

    def finalize(self, status: str) -> None:
        """Hand over what the stage has logged. The run stays open."""
        if status == "success":
            for callback in self._checkpoint_callbacks.values():
                self._scan_and_log_checkpoints(callback)
        if self._session.role() is Role.WRITER:
            self._session.flush()
