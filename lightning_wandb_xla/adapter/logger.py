"""``XlaSafeWandbLogger``, less its base class."""

import functools
import os
from argparse import Namespace
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar, cast

from torch import nn

from lightning_wandb_xla import _factories, nested
from lightning_wandb_xla.adapter import arguments, checkpoints, hooks, mocks, reads
from lightning_wandb_xla.adapter.holder import Holder, Logger
from lightning_wandb_xla.job import credentials
from lightning_wandb_xla.notices import warn
from lightning_wandb_xla.run import options, resume
from lightning_wandb_xla.run.plan import Options, Plan
from lightning_wandb_xla.run.rows import Row
from lightning_wandb_xla.run.stand_in import StandIn
from lightning_wandb_xla.session import LARGE_ARGUMENTS, Role, download_artifact, large_arguments, start
from lightning_wandb_xla.upstream import lightning
from lightning_wandb_xla.upstream.lightning_metrics import step_key

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger as _Stock
else:
    _Stock = object

L = TypeVar("L", bound="LoggerMixin")
F = TypeVar("F", bound=Callable[..., None])

#: Arguments of ``wandb.init`` that our signature names, for LightningCLI. The stock logger takes them as ``kwargs``.
_NAMED = ("entity", "group", "job_type", "tags", "notes", "mode")


def _keeping_none(init: F) -> F:
    """Keep an argument that was given as None in ``_wandb_init``, as the stock logger does."""

    @functools.wraps(init)
    def call(logger: Any, *args: Any, **kwargs: Any) -> None:
        init(logger, *args, **kwargs)
        for name in kwargs.keys() & _NAMED:
            logger._wandb_init.setdefault(name, None)

    return cast(F, call)


class LoggerMixin(Logger, _Stock):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Take the stock logger's place behind any other subclass of it, whose ``super()`` then comes to us."""
        super().__init_subclass__(**kwargs)
        ours = next(base for base in cls.__mro__ if LoggerMixin in base.__bases__)
        stock = ours.__bases__[-1]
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
        health: bool = False,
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
            per_core: Also log each core's own value, as ``per_core/<metric>/<ordinal>``.
            defer_metrics: On XLA, read logged tensors without stalling the step.
            watch_model: What to ``watch`` of the Trainer's model, or of each that Fabric sets up.
            watch_log_freq: The number of optimizer steps between two watched ones.
            resume_from_checkpoint: A checkpoint file or folder, whose run is continued if it exists yet.
            stall_timeout: When no step has ended for this many seconds, report which core holds the job up.
            health: Log where a step's time goes, name the lines that slow or spoil it, and keep each core's output.
            **kwargs: Passed to ``wandb.init``.
        """
        arguments.check(eager=eager, per_core=per_core, defer_metrics=defer_metrics, health=health)
        arguments.check(watch_model=watch_model, watch_log_freq=watch_log_freq, stall_timeout=stall_timeout)
        arguments.check(resume_from_checkpoint=resume_from_checkpoint)
        if log_model not in ("all", True, False, None):
            warn(
                f"Unknown log_model={log_model!r}, so no checkpoint is uploaded. Use True for the best ones, or 'all'."
            )
        if offline and mode not in (None, "offline", "disabled"):
            raise ValueError(f"offline=True contradicts mode={mode!r}. Remove one of them.")
        folder = dir if dir is not None and save_dir in (".", None) else save_dir
        named = dict(zip(_NAMED, (entity, group, job_type, tags, notes, mode), strict=True))
        given: dict[str, Any] = {"id": id if version in (None, "") else version, "project": project, **named}
        given = {**{name: value for name, value in given.items() if value is not None}, **kwargs}
        if resume_from_checkpoint is not None:
            given |= resume.named_by(resume_from_checkpoint, options.checked(given))
        super().__init__(
            name=name,  # type: ignore[arg-type]
            save_dir=folder and os.path.expanduser(folder),  # type: ignore[arg-type]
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
        self._watch_model, self._watch_log_freq = watch_model, watch_log_freq
        own = Options(per_core, defer_metrics, stall_timeout=stall_timeout, health=health, log_model=bool(log_model))
        self._start(own, eager, experiment)

    # The session

    def _start(self, own: Options, eager: bool, run: Any) -> None:
        if mocks.is_mocked(run):
            return self._become_stock(run)
        init = options.checked(self._wandb_init)
        self._followed = options.snapshot(self._wandb_init)
        self._held = start(Plan({"mode": "offline", **init} if self._offline else init, own), eager, run)
        vars(self)["_experiment"] = None
        _factories.turn_on()
        hooks.install()

    def _become_stock(self, run: Any) -> None:
        self._held = None
        vars(self)["_experiment"] = run

    def _stock(self) -> Any:
        return super(Holder, self)

    def _has_session(self, creates: bool = False) -> bool:
        """Return False if wandb has turned out to be mocked. ``creates``: the stock logger would create its run now."""
        session = self._held
        if session is not None and creates and not session.state.is_over:
            if not session.state.is_used or not session.state.is_created:
                self._follow_arguments()
            if not session.state.is_created:
                session.experiment()
        if session is not None and session.state.mock is not None:
            self._become_stock(session.state.mock)
        return self._held is not None

    def _follow_arguments(self) -> None:
        """Apply what the script has changed in ``_wandb_init``, which the stock logger reads only on first use."""
        if changed := options.changed_since(self._followed, self._wandb_init):
            self._followed = options.snapshot(self._wandb_init)
            self._session.update_arguments(changed, "a change to the logger's _wandb_init")

    def _follow_trainer(self, trainer: Any) -> None:
        self._session.watches.follow(trainer, self._watch_model, self._watch_log_freq)

    def _follow_model(self, model: nn.Module) -> None:
        self._session.watches.add_on_every_core(model, self._watch_model, self._watch_log_freq)

    def _overrides(self, name: str) -> bool:
        """Whether a subclass, or the script, has its own in the place of ours."""
        return name in vars(self) or getattr(type(self), name) is not getattr(LoggerMixin, name)

    def _takes_tensors(self) -> bool:
        return not self._overrides("log_metrics") and not self._overrides("experiment")

    @mocks.or_stock(creates=False)
    def __getstate__(self) -> dict[str, Any]:
        large = [name for name in LARGE_ARGUMENTS if name in self._wandb_init and self._session.handle()]
        if not self._session.state.is_created:
            self._follow_arguments()
        init = credentials.without({name: value for name, value in self._wandb_init.items() if name not in large})
        own = {"_wandb_init": init, "_followed": large, "_checkpoint_callbacks": {}}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self._held is not None:
            if left_out := state.get("_followed"):
                large = large_arguments(self._held)
                self._wandb_init.update({name: value for name, value in large.items() if name in left_out})
            self._followed = options.snapshot(self._wandb_init)
            hooks.install()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and self._has_session():
            self._session.finish(error=error)
        self.finish()

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. By default its exit code says whether the last stage failed. In a worker, only flush."""
        if self._has_session():
            self._follow_arguments()
            self._session.finish(exit_code)
        elif self._experiment is not None:
            self._experiment.finish(exit_code)

    # The run

    @property
    @mocks.or_stock(creates=True)
    def experiment(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in that knows the run, and records nothing."""
        return self._session.experiment()

    @property
    def _experiment(self) -> Any:
        """As in the stock logger: None until the run is first used, and on every rank but the writer's."""
        if not self._has_session():
            return vars(self)["_experiment"]
        state = self._session.state
        if not state.is_used:
            return None
        run = self._session.experiment(create=False)
        return None if isinstance(run, StandIn) and not (state.is_closed and state.handle) else run

    @_experiment.setter
    def _experiment(self, run: Any) -> None:
        """Scripts assign another run, or None after ``wandb.finish()`` to have a new one created."""
        session = self._held
        if session is None:
            vars(self)["_experiment"] = run
        elif run is not None and run is session.experiment(create=False):
            session.experiment()
        elif run is not None or session.state.is_over:
            self._start(session.plan.options, eager=False, run=run)

    @property
    @mocks.or_stock(creates=False)
    def version(self) -> str | None:
        """The run's id, once it has one."""
        handle = self._session.handle(wait=True)
        return self._session.plan.init.get("id") if handle is None else handle.id

    @mocks.or_stock(creates=False)
    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of ``gradients``, ``parameters`` or ``all``, every ``log_freq`` optimizer steps."""
        if self._overrides("experiment"):
            self.experiment  # noqa: B018 (the stock logger would reach the run through it)
        self._session.watches.add(model, log, log_freq, log_graph)

    # Logging

    @mocks.or_stock(creates=False)
    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        params = nested.resolved(vars(params) if isinstance(params, Namespace) else params)
        lightning.undecorated(super().log_hyperparams)(self, options.plain_config(params or {}))

    @mocks.or_stock(creates=True)
    def log_metrics(self, metrics: Mapping[str, Any], step: Any = None) -> None:
        data, session = self._row(metrics, step), self._session
        # A subclass may hand out a run of its own, or wrap ours.
        is_replaced = self._overrides("experiment") and (run := self.experiment) is not session.experiment()
        if is_replaced and session.role() is Role.WRITER:
            return run.log(data)
        reads.install(session)
        needs_own = session.plan.options.needs_own_values
        own = {**data, **self._row(reads.thread.unsynced, None)} if needs_own else None
        session.log(Row(data, own=own))

    def _row(self, metrics: Mapping[str, Any], step: Any) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        data = {f"{prefix}{key}": value for key, value in metrics.items()} if prefix else dict(metrics)
        if step is not None and not self._wandb_init.get("sync_tensorboard"):
            data[step_key()] = step
        return data

    def _log_media(self, method: str, key: str, *args: Any, **kwargs: Any) -> None:
        if (read := self._session.read_media(key, (args, kwargs))) is not None:
            lightning.undecorated(getattr(super(), method))(self, key, *read[0], **read[1])

    @mocks.or_stock(creates=True)
    def log_table(self, *args: Any, **kwargs: Any) -> None:
        self._log_media("log_table", *args, **kwargs)

    @mocks.or_stock(creates=True)
    def log_text(self, *args: Any, **kwargs: Any) -> None:
        self._log_media("log_text", *args, **kwargs)

    @mocks.or_stock(creates=True)
    def log_image(self, *args: Any, **kwargs: Any) -> None:
        self._log_media("log_image", *args, **kwargs)

    @mocks.or_stock(creates=True)
    def log_audio(self, *args: Any, **kwargs: Any) -> None:
        self._log_media("log_audio", *args, **kwargs)

    @mocks.or_stock(creates=True)
    def log_video(self, *args: Any, **kwargs: Any) -> None:
        self._log_media("log_video", *args, **kwargs)

    # Artifacts and checkpoints

    @classmethod
    def download_artifact(  # type: ignore[override]
        cls,
        artifact: str,
        save_dir: str | Path | None = None,
        artifact_type: str | None = None,
        use_artifact: bool | None = True,
    ) -> str:
        """Download an artifact, and return its folder to every rank of rank 0's host that asks."""
        arguments = artifact, save_dir, artifact_type, use_artifact
        return download_artifact(functools.partial(super().download_artifact, *arguments), *arguments)

    @mocks.or_stock(creates=False)
    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._log_model not in ("all", True) or self._session.role() is not Role.WRITER:
            return
        if self._log_model == "all" or getattr(checkpoint_callback, "save_top_k", None) == -1:
            return self._scan_and_log_checkpoints(checkpoint_callback)
        self._checkpoint_callbacks[id(checkpoint_callback)] = checkpoint_callback
        if not self._overrides("_scan_and_log_checkpoints"):  # so that they are uploaded even if this process dies
            self._report_checkpoints(checkpoint_callback, are_due=False)

    def _report_checkpoints(self, callback: Any, are_due: bool) -> list[dict[str, Any]]:
        self._session.experiment()  # the artifact is named after the run
        found = checkpoints.describe(callback, self._checkpoint_name or f"model-{self.version}", self.add_file_policy)
        self._session.checkpoint_saved(f"{callback.state_key} {getattr(callback, 'dirpath', '')}", found, are_due)
        return found

    @mocks.or_stock(creates=False)
    def _scan_and_log_checkpoints(self, checkpoint_callback: Any) -> None:
        if self._session.role() is not Role.WRITER:
            return
        found = self._report_checkpoints(checkpoint_callback, are_due=True)
        # Subclasses read these, which the stock logger keeps, to learn what has been uploaded and under which name.
        self._logged_model_time.update(checkpoints.times(checkpoint_callback))
        if found:
            self._checkpoint_name = found[0]["name"]

    @mocks.or_stock(creates=False)
    def finalize(self, status: str) -> None:
        """Hand over what the stage has logged. The run stays open."""
        for callback in self._checkpoint_callbacks.values() if status == "success" else ():
            self._scan_and_log_checkpoints(callback)
        self._session.flush()
