"""The private names that the package cannot do without, checked before a run exists and not in the middle of a job."""

import functools
import pkgutil
from importlib import metadata

TESTED = {"wandb": "0.28.2 to 0.32", "torch": "2.9 to 2.16"}

NAMES = {
    "wandb": "_attach patched util.json_dumps_safer util.json_dumps_safer_history",
    "wandb.sdk.wandb_run": """
        Run._finish Run._console_start Run._console_stop Run._console_raw_callback Run._serialize_custom_charts
        Run._unregister_telemetry_import_hooks Run._config_callback
    """,
    "wandb.sdk.wandb_config": """
        Config._update Config._set_callback Config._set_artifact_callback Config.merge_locked Config._sanitize_dict
    """,
    "wandb.sdk.wandb_helper": "parse_config",
    "wandb.sdk.wandb_login": "_login",
    "wandb.sdk.wandb_setup": "singleton _singleton _singleton_lock _WandbSetup.ensure_service",
    "wandb.sdk.data_types.utils": "history_dict_to_json",
    "wandb.sdk.interface.interface_sock": """
        InterfaceSock._publish InterfaceSock._deliver InterfaceSock.deliver_request_run_status
        InterfaceSock.deliver_poll_exit InterfaceSock._make_run InterfaceSock._publish_run
    """,
    "wandb.sdk.lib.config_util": "dict_from_config_file",
    "wandb.sdk.lib.console_capture": "_module_rlock _stdout_callbacks _stderr_callbacks",
    "wandb.sdk.lib.import_hooks": "_post_import_hooks_lock unregister_all_post_import_hooks",
    "wandb.sdk.lib.module": "set_global unset_globals",
    "wandb.sdk.lib.service.service_connection": "ServiceConnection.inform_finish",
    "wandb.sdk.lib.service.service_token": "UnixServiceToken.from_env_string ServiceToken._as_env_string",
    "torch": "_is_functional_tensor _from_functional_tensor _sync _disable_dynamo _C._current_graph_task_id",
}


@functools.cache
def check() -> None:
    """Raise an ``ImportError`` that names the first one which is missing."""
    for module, names in NAMES.items():
        for name in names.split():
            try:
                pkgutil.resolve_name(f"{module}:{name}")
            except (ImportError, AttributeError) as error:
                library = module.partition(".")[0]
                raise ImportError(
                    f"lightning_wandb_xla needs {module}.{name}, which {library} {metadata.version(library)} does not"
                    f" have. It is tested with {library} {TESTED[library]}. Install one of those, or upgrade"
                    " lightning_wandb_xla."
                ) from error
