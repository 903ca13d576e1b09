"""The training state of this process as of its last finished step, or the reason why there is none."""

from __future__ import annotations

import copy
import zlib
from typing import Any

import torch

from . import steps
from .device import raw_bytes, to_host
from .models import Models, Refusal, instances, refuse_shards
from .plain import Copier, NotPlain

VERSION = 1
SAMPLED_TENSORS, SAMPLED_BYTES = 64, 4096

_Scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


class State:
    def __init__(self, resumed_at: int) -> None:
        known = list(steps.records.items())
        self._records = {optimizer: record for optimizer, record in known if record.steps}
        if not self._records:
            raise Refusal("it has no optimizer that has finished a step")
        refuse_shards([optimizer for optimizer, _ in known])
        self._mark = self._position()
        self._ahead = self._steps_ahead()
        if any(record.period and steps.leader().steps - record.turn == record.period for _, record in known):
            raise Refusal("only some of its optimizers have taken this step, so the state is torn")
        self.trained = list({id(p): p for optimizer in self._records for p in steps.parameters(optimizer)}.values())
        refuse_shards(self.trained)
        found = instances(torch.nn.Module, _Scaler)
        self.models = Models([each for each in found if isinstance(each, torch.nn.Module)], self.trained)
        self._scalers = [each for each in found if isinstance(each, _Scaler) and each._enabled]
        self._resumed_at = resumed_at
        self.approximate = ["random generators and the position in the data are not saved"]

    def _position(self) -> list[tuple[int, bool, int]]:
        return [
            (r.steps, r.updating, sum(map(_finished, list(r.flights))) - len(r.flights)) for r in self._records.values()
        ]

    def check_unchanged(self) -> None:
        if self._position() != self._mark:
            raise Refusal("it trained on while its state was being copied")

    def _steps_ahead(self) -> int:
        """How many steps Python has finished that the device has not begun."""
        counts = set()
        for record in self._records.values():
            if record.captured:
                raise Refusal("its optimizer runs in a CUDA graph, whose steps cannot be told apart")
            unfinished = [flight for flight in list(record.flights) if not _finished(flight)]
            untouched = bool(unfinished) and not unfinished[0].begun.query()
            queued = [flight for flight in unfinished if flight.ended is not None]
            if (queued or record.updating) and not untouched:
                raise Refusal("it is in the middle of an optimizer step, so the state is torn")
            counts.add(len(queued))
        if len(counts) > 1:
            raise Refusal("the GPU has taken this step for only some of the optimizers, so the state is torn")
        return counts.pop()

    def step(self) -> int:
        """From the start of training, where a rescued file or the optimizer's own counter says when that was."""
        counted = max(record.steps for record in self._records.values()) - self._ahead
        own = [self._own_step(state) for optimizer in self._records for state in list(optimizer.state.values())[:1]]
        if counted < 1:
            raise Refusal("the GPU has not finished a step")
        return max(self._resumed_at + counted, *own, 0)

    def _own_step(self, state: Any) -> int:
        step = state.get("step", 0) if isinstance(state, dict) else 0
        return int(Copier()(step)) - (0 if getattr(step, "is_cuda", False) else self._ahead)

    def summary(self) -> dict[str, Any]:
        """Enough for the supervisor to compare the ranks."""
        layout = [(name, tuple(p.shape)) for model in self.models.found for name, p in model.named_parameters()]
        sample = 0
        for parameter in self.trained[:: len(self.trained) // SAMPLED_TENSORS + 1]:
            start, size = (
                count * parameter.element_size() for count in (parameter.storage_offset(), parameter.numel())
            )
            head = raw_bytes(parameter)[start : start + min(size, SAMPLED_BYTES)]
            sample = zlib.crc32(bytes(to_host(head).tolist()), sample)
        held = [tensor for model in self.models.found for tensor in (*model.parameters(), *model.buffers())]
        held += [
            t for o in self._records for state in o.state.values() if isinstance(state, dict) for t in state.values()
        ]
        return {
            "step": self.step(),
            "layout": zlib.crc32(repr(layout).encode()),
            "sample": sample,
            "bytes": sum(t.numel() * t.element_size() for t in held if isinstance(t, torch.Tensor)),
            "ddp": self.models.ddp,
        }

    def document(self) -> dict[str, Any]:
        step, plain = self.step(), Copier()
        optimizers, schedulers = [], []
        for optimizer, record in self._records.items():
            twin, own = self._twins(optimizer, record, step)
            optimizers.append(self._optimizer_state(optimizer, twin))
            schedulers += [self._scheduler_state(scheduler, plain) for scheduler in own]
        try:
            parts = {
                "model": [plain(model.state_dict()) for model in self.models.found],
                "optimizer": plain(optimizers),
                "scheduler": schedulers,
                "scaler": [plain(scaler.state_dict()) for scaler in self._scalers],
            }
        except NotPlain as error:
            raise Refusal(f"its state holds a {error}, which `weights_only=True` cannot load") from None
        document: dict[str, Any] = {"hangdog": VERSION, "step": step}
        document.update({name: states[0] for name, states in parts.items() if states})
        document.update({f"{name}s": states for name, states in parts.items() if len(states) > 1})
        if self.models.loose:
            document["parameters"] = plain(self.models.loose)
        self._admit(step)
        return {**document, "approximate": self.approximate}

    def _twins(self, optimizer: Any, record: steps.Record, step: int) -> tuple[Any, list[Any]]:
        """Stand-ins for the optimizer and its schedulers, with the settings that the next step would have had."""
        unfinished = [flight for flight in record.flights if not _finished(flight)]
        then = unfinished[0].settings if self._ahead else steps.settings(optimizer)
        twin = object.__new__(type(optimizer))
        vars(twin).update(vars(optimizer), param_groups=[dict(then.get(id(g), g)) for g in optimizer.param_groups])
        schedulers = [_scheduler_twin(scheduler, twin, then) for scheduler in steps.schedulers(optimizer)]
        for scheduler in schedulers:
            taken = getattr(scheduler, "last_epoch", None) or getattr(
                getattr(scheduler, "_schedulers", [0])[0], "last_epoch", 0
            )
            if taken != step - 1:
                continue
            # Stuck between the optimizer's step and the scheduler's. A rate that is a tensor would be set in place.
            safe = step > 1 and not any(isinstance(group.get("lr"), torch.Tensor) for group in twin.param_groups)
            if safe and not isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                scheduler.step()
            else:
                self.approximate.append("the scheduler may be one step behind")
        return twin, schedulers

    def _optimizer_state(self, optimizer: Any, twin: Any) -> Any:
        state = optimizer.state_dict()
        for saved, group in zip(state["param_groups"], twin.param_groups):
            saved.update({key: value for key, value in group.items() if key in saved and key != "params"})
        for key, own in state["state"].items() if self._ahead else ():
            if "step" in own and not getattr(own["step"], "is_cuda", False):
                state["state"][key] = {**own, "step": own["step"] - self._ahead}
        return state

    def _scheduler_state(self, scheduler: Any, plain: Copier) -> Any:
        """Without what is not data, such as a function: the scheduler that loads it has its own."""
        kept = {}
        for key, value in scheduler.state_dict().items():
            try:
                kept[key] = plain(value)
            except NotPlain:
                self.approximate.append(f"the scheduler's `{key}` is not saved")
        return kept

    def _admit(self, step: int) -> None:
        records = self._records
        counted = max(record.steps for record in records.values()) - self._ahead
        doubts = {
            "buffers, such as BatchNorm's statistics, may be from a later forward pass": any(
                next(model.buffers(), None) is not None for model in self.models.found
            ),
            "the job changed the weights in place after that step": any(
                not record.updating and steps.versions(optimizer) != record.versions
                for optimizer, record in records.items()
            ),
            "the scaler may be one update behind": any(scaler._per_optimizer_states for scaler in self._scalers),
            "`step` counts from the checkpoint that the job loaded": (
                step == counted and any(record.loaded for record in records.values())
            ),
            "trained tensors that are in no module are under `parameters`": bool(self.models.loose),
        }
        self.approximate += [doubt for doubt, holds in doubts.items() if holds]


def _finished(flight: steps.Flight) -> bool:
    return flight.ended is not None and bool(flight.ended.query())


def _scheduler_twin(scheduler: Any, optimizer: Any, settings: dict[int, Any]) -> Any:
    twin = copy.copy(scheduler)
    vars(twin).update(settings.get(id(scheduler), {}), optimizer=optimizer)
    if hasattr(twin, "_schedulers"):
        twin._schedulers = [_scheduler_twin(part, optimizer, settings) for part in twin._schedulers]
    return twin
