"""Every kind of note in the shared folder: what it holds, who writes it and who reads it."""


class Note(str):
    """A note's name. Where each core or process has its own, that is ``of`` the core or process."""

    def of(self, *parts: object) -> "Note":
        return Note("-".join(map(str, (self, *parts))))

    @property
    def each(self) -> str:
        """What the names that ``of`` gives begin with."""
        return f"{self}-"


#: Of a process id. True; from and for that process. If it is gone, the folder was emptied.
HERE = Note("here")
#: Of a cause. Empty; claimed by the one process of the host that warns of it.
WARNED = Note("warned")

# The run
#: A ``Handle``; from whoever created the run, for the other processes.
RUN = Note("run")
#: A ``Handle``; from a core of another host than the writer's, for its launcher and watchdog.
REMOTE_RUN = Note("told")
#: A ``Handle`` of this host's own run; from the host's first core, for its launcher and watchdog.
COMPANION = Note("companion")
#: ``Details``; from whoever has the run open, for the other processes.
DETAILS = Note("details")
#: True; from the process that ends the run, for any that would attach later.
FINISHED = Note("finished")
#: True; from the first process to find wandb's service dead, for the others.
SERVICE_DIED = Note("dead")
#: Of a random name. When each label last changed, and to what; between the processes that have the run open.
LABELS = Note("labels")
#: Of a random name. A count of lost rows; from each process, for the one that ends the run.
LOST = Note("lost")

# The cores
#: Of an ordinal. A process id; from a core while it runs, for whoever looks for failures.
RUNNING = Note("running")
#: Of an ordinal, "launcher", or "sigterm" and a process id. A ``Cause`` with its time; for the same readers.
FAILURE = Note("failure")
#: Of a process id. The causes that the ranks of all hosts have stored; from whoever read them, for the same readers.
TOLD = Note("ledger")
#: True; from each core of a job that has other hosts, for whoever draws a conclusion about the job.
OTHER_HOSTS = Note("other-hosts")
#: True; from the creator of a resumed run that shows a failure, until training has begun again.
EARLIER_FAILURE = Note("earlier-failure")
#: Of an ordinal. The keys of its pending tensors, with times; from each core, for the writer and the launcher.
PENDING_KEYS = Note("pending")
#: Of a checksum of keys, and an ordinal. True; from each core that gives those keys to ``fabric.log``, for the next.
LOGS_KEYS = Note("keys")
#: Of that checksum. Empty; claimed by the core that counts those.
DECIDING = Note("deciding")
#: Of that checksum. Whether all cores log the keys, in a list; from that core, for the others.
DECIDED = Note("decided")
#: Of a model's index, and an ordinal. The settings; from each core that calls ``watch``, for the others.
WATCHES = Note("watch")

# log_model
#: The checkpoints that each callback keeps; from the writer, for itself and the launcher.
CHECKPOINTS = Note("models")
#: The version of each path that has been uploaded; between the writer and the launcher.
UPLOADED = Note("uploaded")

# use_artifact and download_artifact
#: True; from a rank that has waited for W&B in vain, for the host's later look-ups.
NO_ANSWER = Note("no-answer")
#: A file that the rank which is downloading keeps locked.
DOWNLOAD_LOCK = Note("downloading")
#: Of a checksum of an artifact's version and a folder. The path; from whoever downloaded it, for the other ranks.
DOWNLOADED = Note("downloaded")

# per_core
#: Of a number, a process id and an ordinal. A row; from each core, for the collector, which removes it.
CORE_ROW = Note("row")
#: True; from the process that collects, for the cores. One that cannot see it has another temporary folder.
COLLECTOR = Note("collector")

# stall_timeout and health. Those that are no JSON are called files.
#: Of an ordinal. A file with a ``Beat``; from each core, for the watchdog and the writer.
BEAT = Note("beat")
#: True; from each core that reaches the writer through the store, and from the writer, for this host's processes.
LINKED = Note("linked")
#: A time, and the ``Bulletin`` of each core of another host; from the writer, for itself and the watchdog.
REMOTE_BEATS = Note("remote-beats")
#: Of an ordinal. The stack of such a core that has paused; from the writer, for the watchdog.
REMOTE_STACK = Note("remote-stack")
#: Of an ordinal, with ".log". A file with what the core has printed, for the writer and the launcher.
CORE_LOG = Note("core")
#: Of an ordinal. What the core has seen, by kind; from each core, for the process that has the run open.
EVIDENCE = Note("evidence")
#: Of a cause's checksum. A time and a finding; from whoever came to it first, for the process that has the run open.
FINDING = Note("finding")
#: Of a process id. True; from each launcher of ``emulate --diagnose`` as it ends, for the last, which prints.
EXAMINED = Note("examined")
#: A sentence on how many ranks have come to ``init_process_group``; from each that waits there, for the watchdog.
ARRIVALS = Note("arrivals")
#: A file that the watchdog keeps locked, so that no core starts another.
WATCHDOG_LOCK = Note("watchdog")
#: The timeout, and how to reach the run; from each core, for the watchdog.
WATCHDOG_PLAN = Note("watchdog-plan")
#: True; from the watchdog while it reports, for the process that ends the run.
WATCHDOG_BUSY = Note("watchdog-busy")
#: The last reports; from the watchdog, for itself and the next one.
STALLS = Note("stalls")
#: A time; from the watchdog when it wants stacks, for each core's process.
STACKS_WANTED = Note("stacks-wanted")
#: Of a process id. That time, and each thread's stack; from that process, for the watchdog.
STACKS = Note("stacks")
#: Of a process id. A file with ``faulthandler``'s stacks, for the watchdog if the process cannot answer.
DUMP = Note("dump")
