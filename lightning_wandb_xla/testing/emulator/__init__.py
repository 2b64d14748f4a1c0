"""Lays the CPU out like a TPU, under Lightning's real XLA strategy and torch-xla's real launcher.

``launch`` runs a script, and ``host`` makes its process a part of the ``machine``. Each worker's device is an
``EmulatedRank``, whose ``collectives`` enter the graph by a ``host_call`` and meet over the ``network``. An emulated
process never becomes a plain one again, so nothing here is undone.
"""
