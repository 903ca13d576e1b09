"""Ray: which task each thread runs, which results it waits for, and what the cluster cannot place.

Ray keeps most of this in native code and by thread, so it is noted on the way: when a task is submitted, begins and
ends. The probe's thread calls into Ray only to read, and with a time-out where that asks the cluster.
"""

from __future__ import annotations

import _thread
import sys
import time

from .. import hooks, page, plugins, progress, stacks, wire
from . import ray_cluster

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..subjects import Frames

WORKER = "ray._private.worker"
TASKS_KEPT, ACTORS_KEPT, MOST_AWAITED, MOST_DEMANDS = 4096, 4096, 256, 16
CLUSTER_S = 0.5
# Calls are progress while they take up this much of a second, which a poll for an actor's status does not.
LEAST_WORK_S = 0.01

_TASK_BYTES = 24  # at the start of a reference; its actor's id is the end of that
_ALIVE = 2  # of an actor's states
_NO_ACTOR = "f" * 24
_RAYS_OWN_WORK = ("ray.rllib.", "ray.tune.", "ray.data._internal.execution.operators.")  # the rest only keeps house
_OPTIONS = {"num_cpus": "CPU", "num_gpus": "GPU", "memory": "memory"}

_running: dict[Any, dict[str, Any]] = {}  # by thread or, in an async actor, by task
_submitted: dict[bytes, tuple[str, Any]] = {}  # by task: its name, and its options unless it is an actor's
_made: dict[str, dict[str, Any]] = {}  # by actor
_own: dict[str, Any] = {}  # fields of `Runner`
_work = [0.0, 0.0]  # when the present second began, and how much of it went on calls


def install(ray: Any) -> None:
    worker = sys.modules[WORKER]
    ray_cluster.install(worker)
    hooks.observe(worker, "connect", after=_connected)
    hooks.observe(worker.Worker, "record_task_log_start", _task_begins)
    hooks.observe(worker.Worker, "record_task_log_end", _task_ends)
    hooks.observe(ray.actor.ActorHandle, "_actor_method_call", after=_method_called)
    _observe_options(ray.actor.ActorClass, _actor_made)
    _observe_options(ray.remote_function.RemoteFunction, _function_called)
    plugins.facts["runner"] = _runner
    plugins.subjects.append(_awaited)


def _observe_options(kind: Any, after: Callable[[Any, Any, dict[str, Any]], None]) -> None:
    submit = kind._remote

    def observed(self: Any, *args: Any, **options: Any) -> Any:
        try:
            result = submit(self, *args, **options)
        except BaseException as error:
            hooks.hide_frame(error)
            raise
        hooks.quietly(after, result, self, options)
        return result

    hooks.replace(kind, "_remote", observed)


def _connected(*_: object) -> None:
    worker = sys.modules[WORKER].global_worker
    for table in (_running, _submitted, _made, _own):
        table.clear()
    _own.update(driver=worker.mode == sys.modules[WORKER].SCRIPT_MODE)
    page.note(runner=_own)
    plugins.waits_wake()


def _task_begins(worker: Any, task: Any, *_: object) -> None:
    core, thread = worker.core_worker, _thread.get_ident()
    function, actor = core.get_current_task_function_name(), _actor_of(task)
    name = ".".join(function.split(".")[-2 if actor else -1 :])
    is_rays = function.startswith("ray.") and not function.startswith(_RAYS_OWN_WORK)
    if actor and "holds" not in _own:
        _describe_actor(core, actor, name, is_rays)
    key, thread_or_none = (task.binary(), None) if _own.get("asynchronous") else (thread, thread)
    record = {"id": task.hex(), "name": name, "thread": thread_or_none, "began": None if is_rays else time.monotonic()}
    _keep(_running, key, record, TASKS_KEPT)


def _describe_actor(core: Any, actor: str, first_call: str, is_rays: bool) -> None:
    """Record this Ray actor's id and class and, once its constructor is over, its name and resources."""
    kind, _, method = first_call.partition(".")
    _own.update(actor=actor, kind=kind, internal=is_rays)
    if method != "__init__":
        shares = core.resource_ids().items()
        holds = {name.partition("_group_")[0]: float(sum(share for _, share in units)) for name, units in shares}
        _own.update(name=core.get_actor_name().decode(), asynchronous=core.current_actor_is_asyncio(), holds=holds)
    page.note(runner=_own)  # for when it holds the GIL, and cannot be asked


def _task_ends(_worker: Any, task: Any, *_: object) -> None:
    record = _running.pop(task.binary(), None) or _running.pop(_thread.get_ident(), None)
    if record and record["began"] is not None and worked_since(record["began"]):
        progress.mark()


def worked_since(began: float) -> bool:
    """Add the time since `began` to this second's busy time, and return True each time that adds up to 10 ms."""
    now = time.monotonic()
    if now - _work[0] > 1:
        _work[:] = now, 0.0
    _work[1] += now - began
    if enough := _work[1] >= LEAST_WORK_S:
        _work[1] = 0.0
    return enough


def _actor_of(task: Any) -> str:
    """Return the id of the Ray actor that a task belongs to, or an empty string if it has none."""
    actor: str = task.hex()[16:]
    return "" if actor.startswith(_NO_ACTOR) else actor


def _keep(table: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    table[key] = value
    if len(table) > most:
        for old in list(table)[: most // 4]:
            table.pop(old, None)


def _method_called(result: Any, handle: Any, method: str, *_: object) -> None:
    _note_submitted(result, f"{handle._ray_actor_creation_function_descriptor.class_name}.{method}", None)


def _function_called(result: Any, function: Any, options: dict[str, Any]) -> None:
    _note_submitted(result, function._function_name.rpartition(".")[2], _needs(options, cpus=1))


def _note_submitted(result: Any, name: str, needs: dict[str, float] | None) -> None:
    first = result[0] if type(result) is list and result else result
    if type(first) is sys.modules["ray"].ObjectRef:
        _keep(_submitted, first.binary()[:_TASK_BYTES], (name, needs), TASKS_KEPT)


def _actor_made(handle: Any, actor_class: Any, options: dict[str, Any]) -> None:
    made = {"origin": stacks.here(), "needs": _needs(options, cpus=0)}
    _keep(_made, handle._ray_actor_id.hex(), made, ACTORS_KEPT)


def _needs(options: dict[str, Any], cpus: float) -> dict[str, float]:
    stated = {resource: options[name] for name, resource in _OPTIONS.items() if options.get(name) is not None}
    asked = {"CPU": cpus, **stated, **(options.get("resources") or {})}
    return {stacks.text(resource): float(amount) for resource, amount in asked.items() if amount}


def _runner(request: wire.Request) -> dict[str, Any] | None:
    worker = sys.modules[WORKER].global_worker
    if not (_own and worker.connected) or "fork" in page.notes:
        return None
    told = {**_own, "tasks": list(_running.values())}
    if _own["driver"] and request.get("thorough"):
        told["demands"] = hooks.quietly(_demands, worker) or []
    return told


def _demands(worker: Any) -> list[dict[str, Any]]:
    """Return the resource requests that Ray has not yet scheduled, each with the cluster's free and total amounts."""
    reply = sys.modules["ray.core.generated.autoscaler_pb2"].GetClusterStatusReply()
    reply.ParseFromString(worker.gcs_client.get_cluster_status(timeout_s=CLUSTER_S))
    state = reply.cluster_resource_state
    nodes = [node for node in state.node_states if node.total_resources]
    singles = [([each.request], False) for each in state.pending_resource_requests]
    groups = [(each.requests, True) for each in state.pending_gang_resource_requests]
    return [_demand(bundles, group, nodes) for bundles, group in (groups + singles)[:MOST_DEMANDS]]


def _demand(bundles: Any, group: bool, nodes: list[Any]) -> dict[str, Any]:
    """Return the resources that a Ray request needs, with those free and in total: on one node, unless a `group`."""
    needs: dict[str, float] = {}
    for bundle in bundles:
        for resource, amount in bundle.resources_bundle.items():
            needs[resource] = needs.get(resource, 0.0) + amount
    over: Any = sum if group else max
    return {
        "group": group,
        "needs": needs,
        "free": {name: over([0.0, *(node.available_resources.get(name, 0.0) for node in nodes)]) for name in needs},
        "total": {name: over([0.0, *(node.total_resources.get(name, 0.0) for node in nodes)]) for name in needs},
    }


def _awaited(frames: Frames) -> list[dict[str, Any]]:
    if not frames:
        return []
    (frame, variables), function = frames[0], frames[0][0].f_code.co_name
    module = frame.f_globals.get("__name__")
    if module == WORKER and function in ("get_objects", "wait"):
        references = variables["object_refs" if function == "get_objects" else "ray_waitables"]
        timed = variables["timeout"] not in (None, -1, 10**6)  # the last is `ray.wait`'s own "for ever"
        return [{"type": "results", "timed": timed, **_owed(list(references))}]
    if (module, function) == ("ray._private.object_ref_generator", "_next_sync"):
        return [{"type": "results", "timed": True, **_owed([variables["self"]._generator_ref])}]
    return [{"type": "results", "timed": True}] if module == "ray.util.placement_group" else []


def _owed(references: list[Any]) -> dict[str, Any]:
    """Describe the Ray tasks whose results these ObjectRefs still lack. A result that is in transit does not count."""
    plain = [each for each in references if type(each) is sys.modules["ray"].ObjectRef]
    core = sys.modules[WORKER].global_worker.core_worker
    places = core.get_local_object_locations(plain)
    owed = {}
    for reference in plain:
        if not (places.get(reference, {}).get("object_size") or core.object_exists(reference, memory_store_only=True)):
            owed[reference.binary()[:_TASK_BYTES]] = reference.task_id()
        if len(owed) > MOST_AWAITED:
            break
    complete = len(plain) == len(references) and len(owed) <= MOST_AWAITED
    return {"owed": [_describe_owed(core, task) for task in owed.values()], "complete": complete}


def _describe_owed(core: Any, task: Any) -> dict[str, Any]:
    name, needs = _submitted.get(task.binary(), ("", None))
    actor = _actor_of(task)
    placed = bool(actor) and core.get_local_actor_state(task.actor_id()) == _ALIVE
    told = {"task": task.hex(), "actor": actor, "placed": placed, "name": stacks.text(name), "needs": needs or {}}
    return {**told, **_made.get(actor, {})}
