"""``XlaSafeWandbLogger``, less its base class."""

import os
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from torch import nn

from lightning_wandb_xla import _factories
from lightning_wandb_xla.adapter import checkpoints, hooks
from lightning_wandb_xla.metrics import watch
from lightning_wandb_xla.metrics.recorder import Recorder
from lightning_wandb_xla.run import birth, models, options, resume
from lightning_wandb_xla.run.rows import STEP, Row
from lightning_wandb_xla.upstream import lightning

if TYPE_CHECKING:
    from lightning.pytorch.loggers import WandbLogger as _Stock
else:
    _Stock = object

L = TypeVar("L", bound="LoggerMixin")


class LoggerMixin(hooks.Logger, _Stock):
    def __init__(
        self,
        name: str | int | None = None,
        save_dir: str | Path = ".",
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
        **kwargs: Any,
    ) -> None:
        """Log one exact Weights & Biases run from any number of cores.

        Args:
            name: The run's display name.
            save_dir: Where checkpoints and wandb's files go. If it is remote, wandb's files stay local.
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
            watch_model: What to ``watch`` of the Trainer's model.
            watch_log_freq: The number of optimizer steps between two watched ones.
            resume_from_checkpoint: A checkpoint file or folder, whose run is continued if it exists yet.
            **kwargs: Passed to ``wandb.init``.
        """
        watch.check(watch_model, watch_log_freq)
        if log_model not in ("all", True, False):
            raise ValueError(f"Unknown log_model={log_model!r}. Use 'all', True or False.")
        if offline and mode not in (None, "offline", "disabled"):
            raise ValueError(f"offline=True contradicts mode={mode!r}. Remove one of them.")
        folder = os.path.expanduser(dir if dir is not None and save_dir in (".", None) else save_dir or ".")
        run = {"name": name, "dir": folder, "id": id if version is None else version, "project": project}
        labels = {"entity": entity, "group": group, "job_type": job_type, "tags": tags, "notes": notes}
        modes = {"mode": mode or ("offline" if offline else None), "anonymous": "allow" if anonymous else None}
        init = options.checked({**run, **labels, **modes}, kwargs)
        if resume_from_checkpoint is not None:
            init = resume.continued(init, resume_from_checkpoint)
        super().__init__(
            name=init.get("name"),
            save_dir=folder,
            offline=offline,
            id=init.get("id"),
            project=init.get("project"),
            log_model=log_model,
            prefix=prefix,
            checkpoint_name=checkpoint_name,
            add_file_policy=add_file_policy,
        )
        self._watch_model, self._watch_log_freq = watch_model, watch_log_freq
        self._uses_tensorboard = bool(init.get("sync_tensorboard"))
        init["project"] = self._project
        _factories.logger_constructed = True
        hooks.install()
        self._recorder = birth.start(Recorder, init, eager, experiment, per_core=per_core, defer=defer_metrics)
        self._watches = self._recorder.watches

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_checkpoint_callbacks": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        hooks.install()

    def __enter__(self: L) -> L:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self._recorder.finished:
            self._recorder.leave(error)
        self.finish()

    def finish(self, exit_code: int | None = None) -> None:
        """End the run. By default its exit code says whether the last stage failed. In a worker, only flush."""
        self._recorder.finish(exit_code)

    @property
    def experiment(self) -> Any:
        """The run, for the writer. Every other rank gets a stand-in that knows the run, and records nothing."""
        return self._recorder.experiment

    @property
    def version(self) -> str | None:
        """The run's id, once it has one."""
        handle = self._recorder.identity()
        return self._id if handle is None else handle.id

    def watch(
        self, model: nn.Module, log: str | None = "gradients", log_freq: int = 100, log_graph: bool = True
    ) -> None:
        """Log histograms of ``gradients``, ``parameters`` or ``all``, every ``log_freq`` optimizer steps."""
        watch.add(self._watches, self._recorder, model, log, log_freq, log_graph)

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        lightning.undecorated(super().log_hyperparams)(self, params)

    def log_metrics(self, metrics: Mapping[str, Any], step: Any = None) -> None:
        data = self._row(metrics, step)
        own = {**data, **self._row(hooks.unsynced.values, None)} if self._recorder.per_core else None
        self._recorder.record(Row(data), own)

    def _row(self, metrics: Mapping[str, Any], step: Any) -> dict[str, Any]:
        prefix = self._prefix and self._prefix + self.LOGGER_JOIN_CHAR
        data = {f"{prefix}{key}": value for key, value in metrics.items()} if prefix else dict(metrics)
        if step is not None and not self._uses_tensorboard:
            data[STEP] = step
        return data

    def _on_writer(self, method: str, *args: Any, **kwargs: Any) -> None:
        recorder = self._recorder
        if recorder.writer() is not None or recorder.core() is None:
            lightning.undecorated(getattr(super(), method))(self, *args, **kwargs)

    def log_table(self, *args: Any, **kwargs: Any) -> None:
        self._on_writer("log_table", *args, **kwargs)

    def log_text(self, *args: Any, **kwargs: Any) -> None:
        self._on_writer("log_text", *args, **kwargs)

    def log_image(self, *args: Any, **kwargs: Any) -> None:
        self._on_writer("log_image", *args, **kwargs)

    def log_audio(self, *args: Any, **kwargs: Any) -> None:
        self._on_writer("log_audio", *args, **kwargs)

    def log_video(self, *args: Any, **kwargs: Any) -> None:
        self._on_writer("log_video", *args, **kwargs)

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        if self._log_model and self._recorder.writer() is not None:
            self._checkpoint_callbacks[checkpoint_callback.state_key] = checkpoint_callback
            self._post_checkpoints()
            if self._log_model == "all" or getattr(checkpoint_callback, "save_top_k", None) == -1:
                models.upload(self._recorder, final=False)

    def _post_checkpoints(self) -> None:
        name = self._checkpoint_name or f"model-{self.version}"
        for key, callback in self._checkpoint_callbacks.items():
            models.post(self._recorder, str(key), checkpoints.describe(callback, name, self.add_file_policy))

    def finalize(self, status: str) -> None:
        """A stage has ended, but not the run."""
        if self._recorder.writer(create=False) is not None:
            self._post_checkpoints()
            self._checkpoint_callbacks.clear()
            models.upload(self._recorder, final=False)
            self._recorder.flush()
