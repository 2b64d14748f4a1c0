"""How long the package waits for each thing, in seconds. Tests shorten them here."""


class Timeouts:
    # wandb
    #: For another thread to open the run or to end it.
    open_or_finish = 120.0
    #: For wandb's service, or a device, while it does not answer.
    unresponsive = 30.0
    #: For the rows of the step before last, at the start of a step.
    keep_pace = 2.0
    #: For a call, before we ask whether the service still answers.
    slow_call = 2.0
    #: At the end of a run, while no upload gets through. It is longer than wandb's own pause between two tries.
    upload = 75.0
    #: The same while the server has told wandb to wait.
    rate_limit = 600.0
    #: The same once a run of that server has been given up on, or the service has stopped answering.
    hopeless_upload = 5.0
    #: For the server to say what the run's page shows. A failure is shown that much later if it is down.
    read_page = 3.0
    #: For an artifact's look-up. A download takes as long as it does.
    artifact = 60.0

    # Other processes
    #: Between two calls of a plugin's ``on_tick``.
    tick = 0.5
    #: For rank 0 to name its run as a stage begins. It is longer than ``wandb.init`` may take.
    join = 100.0
    #: The same for a rank that merely asks for the run's id. Rank 0 may have no logger at all.
    find_run = 20.0
    #: For the process group's store.
    store = 2.0
    #: What rank 0 has read from that store is ignored once it is this old, as when its process is stuck.
    remote_status = 5.0
    #: For the cloud's metadata server to count a TPU's hosts.
    count_hosts = 3.0
    #: For the other ranks' last ``per_core`` rows.
    per_core = 10.0

    # SIGTERM
    #: For the rows to reach wandb's service.
    sigterm_flush = 5.0
    #: For the workers to end, before they are killed.
    sigterm_workers = 10.0
    #: For the runs to be finished.
    sigterm_finish = 8.0

    # XLA
    #: For a sync, before a background thread reads the logged values.
    idle_read = 2.0
    #: For the other cores to log a pending tensor too, before we warn that only one does.
    lone_key = 30.0

    # stall_timeout and health
    #: For a rank's stack, by a signal.
    stack = 2.0
    #: For a stall's report that is on its way as the run ends.
    stall_report = 15.0
    #: For all ranks to tell of their first value that is not finite. They read their values at different times.
    nonfinite = 5.0
    #: Between two uploads of the ranks' logs.
    upload_logs = 30.0


timeouts = Timeouts()
