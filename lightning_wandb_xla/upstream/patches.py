"""Every patch that the package makes. The feature that needs one applies it, and gives the replacement.

``tests/project/test_upstream.py`` fails when upstream changes a target.
"""

from lightning_wandb_xla.upstream.patching import Patch, Scope


def _in(packages: tuple[str, ...], *modules: str) -> tuple[str, ...]:
    return tuple(f"{package}.{module}" for package in packages for module in modules)


TRAINERS = ("lightning.pytorch", "pytorch_lightning")
FABRICS = ("lightning.fabric", "lightning_fabric")
_LOGGING = "trainer.connectors.logger_connector"
_CONNECTOR = _in(TRAINERS, f"{_LOGGING}.logger_connector")
_LOGGER = _in(FABRICS, "loggers.logger")
_SOCKET = ("wandb.sdk.interface.interface_sock",)

# Lightning. These outlast the run, since a later stage with a finished logger must still agree with the other ranks.
TRAINER_STAGE = Patch(
    _in(TRAINERS, "trainer.call"),
    "_call_and_handle_interrupt",
    Scope.LOGGER,
    "No hook runs in the main process before workers start, or in a worker that fails.",
)
FABRIC_LAUNCH = Patch(
    _in(FABRICS, "fabric"), "Fabric._wrap_and_launch", Scope.LOGGER, "Fabric has no hook for a launch or its failure."
)
RANKS_KNOWN = Patch(
    _in(TRAINERS, "trainer.connectors.data_connector"),
    "_DataConnector.prepare_data",
    Scope.LOGGER,
    "No hook runs on every rank before prepare_data, which may need the run.",
)
CHECKPOINT = Patch(
    _in(TRAINERS, "trainer.connectors.checkpoint_connector"),
    "_CheckpointConnector.dump_checkpoint",
    Scope.LOGGER,
    "on_save_checkpoint is skipped for weights-only checkpoints, which would not name their run.",
)
FABRIC_SAVE = Patch(FABRIC_LAUNCH.modules, "Fabric.save", Scope.LOGGER, "No hook lets a checkpoint name its run.")
FABRIC_LOAD = Patch(FABRIC_LAUNCH.modules, "Fabric.load", Scope.LOGGER, "It would return our entry to the script.")
FABRIC_SETUP = Patch(
    FABRIC_LAUNCH.modules, "Fabric.setup_module", Scope.LOGGER, "Unlike setup, it tells no callback of the model."
)
SIGTERM_NOTICE = Patch(
    _in(TRAINERS, "trainer.connectors.signal_connector"),
    "_SignalConnector._sigterm_notifier_fn",
    Scope.LOGGER,
    "On several ranks it begins with a collective, which may fail or hang before our own handler is called.",
)
REQUEUE = Patch(
    SIGTERM_NOTICE.modules,
    "_SignalConnector._slurm_sigusr_handler_fn",
    Scope.LOGGER,
    "No hook says that the job is being requeued, and SLURM may then kill it with no SIGTERM that we hear.",
)
LOG_METRICS = Patch(
    _CONNECTOR,
    "_LoggerConnector.log_metrics",
    Scope.LOGGER,
    "The Trainer reads each metric from the device before a logger sees it.",
)
FABRIC_LOG = Patch(
    _in(FABRICS, "fabric"),
    "Fabric.log_dict",
    Scope.LOGGER,
    "Fabric reads each metric from the device before a logger sees it.",
)
BAR_READ = Patch(
    _in(TRAINERS, f"{_LOGGING}.result"),
    "convert_tensors_to_scalars",
    Scope.LOGGER,
    "A progress bar's metric is read from the device several times a step.",
)
STEP_METRICS = Patch(_CONNECTOR, "_LoggerConnector.metrics", Scope.LOGGER, BAR_READ.reason)
BAR_METRICS = Patch(
    _CONNECTOR,
    "_LoggerConnector.progress_bar_metrics",
    Scope.LOGGER,
    "The bar can do with a value that is a step old, and other callers cannot.",
)
BATCH_END = Patch(
    _CONNECTOR, "_LoggerConnector.on_batch_end", Scope.LOGGER, "No hook runs after a step's last call of self.log."
)
EPOCH_END = Patch(
    _CONNECTOR,
    "_LoggerConnector.epoch_end_reached",
    Scope.LOGGER,
    "No hook runs before the bar shows an epoch's last values.",
)
UNSYNCED = Patch(
    _in(TRAINERS, f"{_LOGGING}.result"),
    "_ResultCollection.update_metrics",
    Scope.LOGGER,
    "Lightning keeps only a metric's synced value, and neither each core's own nor the line that logged it.",
)

# On the class of another logger that is used beside ours on XLA, or on a subclass of ours.
OTHER_LOG = Patch(
    _LOGGER, "Logger.log_metrics", Scope.RUN, "A direct call would overtake the rows that are still being read."
)
OTHER_SAVE = Patch(_LOGGER, "Logger.save", Scope.RUN, "It would miss the rows that are still being read.")
OTHER_FINALIZE = Patch(_LOGGER, "Logger.finalize", Scope.RUN, OTHER_SAVE.reason)

# Lightning and Python, in an XLA worker.
RANK_WRITE = Patch(
    _in(TRAINERS + FABRICS, "strategies.xla", "strategies.xla_fsdp"),
    "rank_zero_only",
    Scope.WORKER,
    "Each PJRT thread overwrites its sibling's rank.",
)
LOCAL_RANK = Patch(
    _in(TRAINERS + FABRICS, "strategies.xla"),
    "XLAStrategy.local_rank",
    Scope.WORKER,
    "The main process asks a strategy that never ran, and gets any core's results.",
)
FSDP_LOCAL_RANK = Patch(
    _in(FABRICS, "strategies.xla_fsdp"), "XLAFSDPStrategy.local_rank", Scope.WORKER, LOCAL_RANK.reason
)
RESULTS = Patch(
    _in(TRAINERS, "strategies.launchers.xla"),
    "_XLALauncher._collect_rank_zero_results",
    Scope.WORKER,
    "With PJRT threads, the main process gets untrained weights.",
)
LOADERS = Patch(
    _in(TRAINERS, "trainer.connectors.data_connector") + _in(FABRICS, "fabric"),
    "_replace_dunder_methods",
    Scope.WORKER,
    "Two PJRT threads fail at random when they build their DataLoaders together.",
)
THREAD_START = Patch(("threading",), "Thread.start", Scope.WORKER, "A thread does not know which core started it.")
FORK = Patch(
    ("os",),
    "fork",
    Scope.WORKER,
    "From Python 3.12, filelock fails forks that overlap, and the core then waits for its DataLoader for ever.",
)

# Python. A spawned child gets it too, before it knows whether it is a pool's worker. If not, calls are passed on.
LOCK_WAIT = Patch(
    ("multiprocessing.synchronize",),
    "SemLock.__enter__",
    Scope.CHILD,
    "A pool's idle worker can sleep through a SIGTERM that has a handler, and the pool then waits for it for ever.",
)

# torch-xla
CORE_START = Patch(
    ("torch_xla._internal.pjrt",), "_SpawnFn.__call__", Scope.WORKER, "No hook runs in a core before the user's code."
)
SYNC = Patch(
    ("torch_xla",),
    "_XLAC._xla_step_marker",
    Scope.RUN,
    "A sync reuses the buffer of a tensor that was changed in place, so a logged value must be copied first.",
)
PARTIAL_SYNC = Patch(("torch_xla",), "_XLAC._xla_sync_multi", Scope.RUN, SYNC.reason)
COMPILED_STEP = Patch(
    ("torch_xla",), "_XLAC._run_cached_graph", Scope.RUN, "A compiled step may reuse buffers too, and needs no sync."
)
CLEAR_PENDING = Patch(
    ("torch_xla",), "_XLAC._clear_pending_irs", Scope.RUN, "Compiling a step discards every value that is pending."
)

# torch and torch-xla, with stall_timeout or health.
NEXT_BATCH = Patch(
    ("torch.utils.data.dataloader",), "_BaseDataLoaderIter.__next__", Scope.LOOP, "No hook times the wait for a batch."
)
NEXT_XLA_BATCH = Patch(
    ("torch_xla.distributed.parallel_loader",), "ParallelLoader.next_item", Scope.LOOP, NEXT_BATCH.reason
)
BACKWARD = Patch(
    ("torch.autograd",), "backward", Scope.LOOP, "Once it has begun, a slow core looks like those that wait for it."
)
LOOP_SYNC = Patch(("torch_xla",), "_XLAC._xla_step_marker", Scope.LOOP, "No hook says whether a step has a sync.")

# torch, in a job of several processes.
CONNECTING = Patch(
    ("torch.distributed",),
    "init_process_group",
    Scope.RUN,
    "It waits for the other ranks in native code, where it hears no SIGTERM and does not say who is missing.",
)
DISCONNECTING = Patch(
    ("torch.distributed",),
    "destroy_process_group",
    Scope.RUN,
    "It takes the store away, and makes the other ranks fail, before an error in the script has reached us.",
)

# wandb
GLOBALS = Patch(
    ("wandb",), "__getattr__", Scope.RUN, "wandb.run, wandb.log and the like are the same for every thread."
)
SET_GLOBALS = Patch(
    ("wandb.sdk.lib.module",), "set_global", Scope.RUN, "Attaching would hand the run to the sibling thread too."
)
UNSET_GLOBALS = Patch(
    ("wandb.sdk.lib.module",), "unset_globals", Scope.RUN, "The end of another run would hide the logger's."
)
INIT = Patch(("wandb",), "init", Scope.RUN, "A later wandb.init() ignores its arguments, or ends the logger's run.")
TEARDOWN = Patch(("wandb",), "teardown", Scope.RUN, "It would end the service while rows are on their way.")

SERVICE_EXIT = Patch(
    ("wandb.sdk.lib.service.service_connection",),
    "ServiceConnection.teardown",
    Scope.LOGGER,
    "A run must end after the script's own exit handlers, and before wandb's.",
)

# wandb and Python, on the logger's own run and on the console's streams.
PUBLISH = Patch(
    _SOCKET,
    "InterfaceSock._publish",
    Scope.RUN,
    "It blocks on a frozen service, raises on a dead one, and would let the summary overtake rows.",
)
DELIVER = Patch(
    _SOCKET, "InterfaceSock._deliver", Scope.RUN, "It blocks on a frozen service, and would miss queued rows."
)
CONSOLE = Patch(
    ("sys",), "stdout.write", Scope.RUN, "wandb cannot tell one core's output from another's. So too for stderr."
)

# Accelerate
ENVIRONMENT = Patch(
    ("accelerate.utils.environment",),
    "clear_environment",
    Scope.LOGGER,
    "Accelerate empties os.environ under the sibling thread.",
)
INIT_TRACKERS = Patch(
    ("accelerate.accelerator",),
    "Accelerator.init_trackers",
    Scope.LOGGER,
    "A tracker object is not given the project's name or init_kwargs.",
)

ALL = [value for value in list(globals().values()) if isinstance(value, Patch)]
