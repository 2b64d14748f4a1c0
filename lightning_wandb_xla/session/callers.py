"""The cores of this process that use one logger, and the facts about the calling one that ``role`` decides on."""

from lightning_wandb_xla.job import failures
from lightning_wandb_xla.job.construction import Construction
from lightning_wandb_xla.job.folder import SharedFolder
from lightning_wandb_xla.ranks import binding, cores
from lightning_wandb_xla.ranks.cores import Core
from lightning_wandb_xla.session.role import Caller
from lightning_wandb_xla.session.state import State, Writer
from lightning_wandb_xla.upstream import lightning, python, xla

_ALONE_WITH_ITS_RUN = Caller(opened_it_alone=True)


class Callers:
    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder
        #: None if the logger was constructed in another process.
        self.construction: Construction | None = None
        self.strategy_core: Core | None = None
        #: The ordinals that the shared folder shows as running.
        self.joined: set[int] = set()
        self._is_closed = False

    def constructed(self, construction: Construction | None) -> None:
        self.construction = construction

    def told(self, core: Core | None) -> None:
        """What a strategy says of this process. A PJRT thread knows by itself."""
        self.strategy_core = core

    def core(self) -> Core | None:
        return cores.thread_core() or self.strategy_core or cores.process_core()

    def facts(self, state: State, is_connected: bool) -> Caller:
        if state.is_over:
            return Caller(run_is_over=True)
        named = cores.thread_core() or self.strategy_core or cores.xla_process_core()
        is_unnamed_original = named is None and self.construction is not None
        if is_unnamed_original and is_connected and not self.joined:
            return _ALONE_WITH_ITS_RUN
        core, is_elsewhere = named or cores.process_core(), state.writer is Writer.ANOTHER_PROCESS
        caller = Caller(is_helper=cores.is_helper_process(), is_importing_main=python.importing_main_again())
        if core is not None:
            return caller._replace(ordinal=core.ordinal, may_be_its_own_job=is_unnamed_original and not is_elsewhere)
        return caller._replace(
            writer_is_elsewhere=is_elsewhere or (xla.in_worker() and python.in_child()),
            worker_created_it=state.ends_here and (is_connected or self._folder.has("run")),
            may_have_peers=state.writer is Writer.UNKNOWN or lightning.process_rank() != 0,
        )

    def join(self, caller: Caller) -> bool:
        """Whether the caller is a core that is new here. If its process dies from now on, the run has failed."""
        is_core = caller.ordinal is not None and not caller.is_helper and not caller.is_importing_main
        if not is_core or caller.ordinal is None or caller.ordinal in self.joined or self._is_closed:
            return False
        self.joined.add(caller.ordinal)
        binding.bind()
        failures.arrive(self._folder, caller.ordinal)
        return True

    def depart(self, *ordinals: int) -> None:
        for ordinal in ordinals:
            self.joined.discard(ordinal)
            failures.depart(self._folder, ordinal)

    def close(self) -> None:
        """As the process exits. A thread that outlived its core may have joined again in that core's name."""
        self._is_closed = True
        self.depart(*self.joined)
