"""Every test job starts with this. Collecting garbage while torch is imported takes a third of a job's time."""

import gc

gc.set_threshold(1_000_000)
