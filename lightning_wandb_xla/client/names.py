"""The private names of wandb that we cannot do without. They are checked as a job is set up, and not in mid-run."""

import functools
import pkgutil
from importlib import metadata

TESTED = "0.28.2 to 0.32"
#: For each set-up, the modules and classes below ``wandb.sdk`` and their names. An instance's attribute counts too.
NAMES = {
    "every job": {
        "wandb_run:Run": """
            _finish _console_start _console_stop _serialize_custom_charts _unregister_telemetry_import_hooks
            _config_callback _settings _config _interface _local_step _is_finished _out_redir _err_redir
        """,
        "wandb_config:Config": """
            _update _set_callback _set_artifact_callback merge_locked _sanitize_dict _items _locked
        """,
        "wandb_settings:Settings": "_offline",
        "wandb_helper": "parse_config",
        "wandb_setup": "singleton _singleton",
        "wandb_setup:_WandbSetup": "ensure_service _settings _settings_environ _connection _active_runs",
        "data_types.utils": "history_dict_to_json",
        "interface.interface_sock:InterfaceSock": """
            _publish _deliver deliver_request_run_status deliver_poll_exit _make_run _publish_run
        """,
        "lib.module": "set_global unset_globals",
        "lib.service.service_connection:ServiceConnection": "inform_finish _proc _cleanup _finalizer",
        "lib.service.service_finalizer:ServiceFinalizer": "_queue",
        "lib.service.service_process:ServiceProcess": "_process",
        "lib.service.service_token:ServiceToken": "_as_env_string",
    },
    "workers": {
        "wandb_init": "_attach",
        "wandb_run:Run": "_console_raw_callback",
        "wandb_setup": "_singleton_lock",
        "lib.console_capture": "_module_rlock _is_writing _stdout_callbacks _stderr_callbacks",
        "lib.import_hooks": "_post_import_hooks_lock unregister_all_post_import_hooks",
        "lib.service.service_token:UnixServiceToken": "from_env_string _path",
    },
    "a login": {"wandb_login": "_login"},
    "a sweep": {"lib.config_util": "dict_from_config_file"},
}


@functools.cache
def require(setup: str) -> None:
    """Raise an ``ImportError`` for the first name that this set-up needs and wandb does not have."""
    for path, names in NAMES[setup].items():
        for name in names.split():
            if not _has(f"wandb.sdk.{path}", name):
                raise ImportError(
                    f"For {setup}, lightning_wandb_xla needs {name} of wandb.sdk.{path}, which wandb"
                    f" {metadata.version('wandb')} does not have. It is tested with wandb {TESTED}. Install one of"
                    " those, or upgrade lightning_wandb_xla."
                )


def _has(path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return False
    methods = vars(owner).values() if isinstance(owner, type) else ()
    return hasattr(owner, name) or any(name in one.__code__.co_names for one in methods if hasattr(one, "__code__"))
