"""Every private name and patch that we rely on, one file a library. ``tests/test_upstream.py`` pins each of them."""
