import importlib.util
import os
import signal
import sys
import warnings

# Before anything imports wandb or torch-xla: no test may reach beyond loopback.
for _name in [name for name in os.environ if name.startswith("WANDB_")]:
    del os.environ[_name]
os.environ.update(
    WANDB_MODE="offline",
    WANDB_BASE_URL="http://127.0.0.1:1",
    WANDB_ERROR_REPORTING="false",
    WANDB_X_DISABLE_STATS="true",
    TPU_SKIP_MDS_QUERY="1",
    TPU_ACCELERATOR_TYPE="v3-8",
    PJRT_DEVICE="CPU",
    RES_OPTIONS="attempts:0",  # no DNS query: torch.distributed would look up the name of ::ffff:127.0.0.1
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
)
# A shell starts a background command with Ctrl-C ignored, and the jobs that we interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

import pytest  # noqa: E402
import wandb  # noqa: E402
from harness import Job  # noqa: E402
from internals import end_all_sessions  # noqa: E402

from lightning_wandb_xla.testing import LocalServer  # noqa: E402
from lightning_wandb_xla.util.log import LoggingWarning  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--require-xla", action="store_true", help="fail instead of skipping tests that need torch-xla")


def pytest_ignore_collect(collection_path):
    """Job scripts are no doctests."""
    is_script = collection_path.suffix == ".py" and not collection_path.name.startswith("test_")
    return is_script or None


def pytest_collection_modifyitems(config, items):
    if importlib.util.find_spec("torch_xla"):
        return
    if config.getoption("--require-xla"):
        raise pytest.UsageError("torch-xla is not installed, so the XLA tests would be skipped")
    for item in items:
        if item.get_closest_marker("xla"):
            item.add_marker(pytest.mark.skip(reason="needs torch-xla"))


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps wandb away from the developer's own key, settings and cache."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update({f"WANDB_{name}_DIR": str(home / name) for name in ("CONFIG", "CACHE", "DATA", "ARTIFACT")})
    os.environ["NETRC"] = str(home / "netrc")


@pytest.fixture(scope="module", autouse=True)
def no_job_outlives_its_module():
    yield
    while Job.started:
        Job.started.pop().kill()


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """Making it an error would not do: the package then prints the warning, and goes on."""
    with warnings.catch_warnings(record=True) as caught:
        yield
    assert [str(one.message) for one in caught if one.category is LoggingWarning] == []


@pytest.fixture(autouse=True)
def no_swallowed_error(request, caplog):
    """Unless the test has the mark ``swallows``. ``Job.wait`` allows other processes none."""
    yield
    if not request.node.get_closest_marker("swallows"):
        records = [record for record in caplog.get_records("call") if record.name == "lightning_wandb_xla"]
        assert [repr(record.exc_info[1]) for record in records if record.levelname == "ERROR"] == []


@pytest.fixture
def here(tmp_path, monkeypatch):
    """For a test that logs in this very process."""
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    end_all_sessions()
    wandb.teardown()


@pytest.fixture
def server():
    with LocalServer() as server:
        yield server


@pytest.fixture
def online(server, here, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    yield server
    server.down = False
    wandb.teardown()
