"""Finds why a job crawls or trains wrongly. It needs no run, and serves both ``health`` and ``emulate --diagnose``.

``examiner`` follows a core, which posts what it sees as ``evidence``. ``findings`` draws the conclusions.
"""
