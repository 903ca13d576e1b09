"""The driver's side of a Ray cluster that was started first, whose workers are not the supervisor's descendants.

The job's runtime environment gets one variable, which only its own workers inherit. With it `hangdog.pth` starts an
agent on their node. The supervisor and the agents write to each other in Ray's key-value store, which the
supervisor reaches through this probe.
"""

from __future__ import annotations

import os
import sys

from .. import hooks, page, server, wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "HANGDOG_OUTPOST"
NAMESPACE = b"hangdog"
STORE_S = 1.0

_results = [0]  # how often `ray.get` has returned


def install(worker: Any) -> None:
    connect = worker.connect

    def connecting(node: Any, *args: Any, **options: Any) -> Any:
        hooks.quietly(_before_connecting, worker, node, options)
        try:
            return connect(node, *args, **options)
        except BaseException as error:
            hooks.hide_frame(error)
            raise

    hooks.replace(worker, "connect", connecting)


def _before_connecting(worker: Any, node: Any, options: dict[str, Any]) -> None:
    config = options.get("job_config")
    if options.get("mode") != worker.SCRIPT_MODE:
        page.note(ray_store=str(node.gcs_address))
    elif not node.head and config and not config._client_job:
        key, given = os.urandom(12).hex(), config.runtime_env or {}
        config.set_runtime_env({**given, "env_vars": {**(given.get("env_vars") or {}), VARIABLE: key}})
        script = getattr(sys.modules["__main__"], "__file__", None)
        page.note(ray_job=key, main_file=script and str(script))
        if "ray_store" not in server.handlers:
            server.handlers["ray_store"] = lambda request: _exchange_messages(worker.global_worker, request)
            hooks.observe(worker.Worker, "deserialize_objects", _count_result)


def _count_result(*_: object) -> None:
    _results[0] += 1


def _exchange_messages(worker: Any, request: wire.Request) -> dict[str, Any]:
    """Write the request's messages to Ray's key-value store, and return the stored ones with the requested prefix."""
    messages = hooks.attempt(_exchange, worker.gcs_client, request) if worker.connected else None
    return {"messages": messages or {}, "results": _results[0]}


def _exchange(store: Any, request: wire.Request) -> dict[bytes, bytes]:
    for key, message in request["put"].items():
        store.internal_kv_put(key, message, True, NAMESPACE, STORE_S)
    keys = store.internal_kv_keys(request["get"], NAMESPACE, STORE_S)
    return dict(store.internal_kv_multi_get(keys, NAMESPACE, STORE_S)) if keys else {}
