"""The training state of this process as of its last finished step, or the reason why there is none."""

from __future__ import annotations

import zlib
from typing import Any

import torch

from ..tensors import samples
from ..tracking import starting_step, steps, weight_checks
from ..tracking.between_updates import Pause
from .discovery import Models, Refusal, instances, refuse_shards
from .plain import Copier, NotPlain
from .schedules import Settings

VERSION = 1

_Scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


class State:
    """Making one reads nothing from a GPU. Its methods do, and are for use within `device.own_streams`."""

    def __init__(self) -> None:
        known = list(steps.records.items())
        # One that wraps another comes first, since that is the one that the job will load.
        self._records = dict(sorted((pair for pair in known if pair[1].steps), key=lambda pair: pair[1].wrapped))
        if not self._records:
            raise Refusal("it has no optimizer that has finished a step")
        refuse_shards([optimizer for optimizer, _ in known])
        self.pause = Pause(self._records, [record for _, record in known])
        self._ahead = self.pause.ahead
        self.trained = list({id(p): p for optimizer in self._records for p in samples.parameters(optimizer)}.values())
        refuse_shards(self.trained)
        found = instances(torch.nn.Module, _Scaler)
        self.models = Models([each for each in found if isinstance(each, torch.nn.Module)], self.trained)
        self._scalers = [each for each in found if isinstance(each, _Scaler) and each._enabled]

    def step(self) -> int:
        """The steps finished since the start of training."""
        if max(record.steps for record in self._records.values()) <= self._ahead:
            raise Refusal("the GPU has not finished a step")
        return max(self._step_of(optimizer, record) for optimizer, record in self._records.items())

    def _step_of(self, optimizer: Any, record: steps.OptimizerRecord) -> int:
        own, before = self._own_count(optimizer), record.count.before()
        if own is not None and (record.reloaded or before is None):
            return own
        if before is None:
            raise Refusal(
                "its step is unknown: it resumed from a checkpoint that has no `step` or `global_step` beside the "
                "weights, and its optimizer does not count"
            )
        return max(before + record.steps - self._ahead, own or 0)

    def _own_count(self, optimizer: Any) -> int | None:
        """The step by the optimizer's own counter, if it keeps one."""
        state = next(iter(optimizer.state.values()), None)
        if not isinstance(state, dict) or state.get("step") is None:
            return None
        return int(Copier()(state["step"])) - (0 if getattr(state["step"], "is_cuda", False) else self._ahead)

    def summary(self) -> dict[str, Any]:
        """What the supervisor needs to tell replicas from shards. `local` is a digest of what no DDP keeps alike."""
        trained, found = set(map(id, self.trained)), self.models.found
        layout = [(name, tuple(p.shape), id(p) in trained) for model in found for name, p in model.named_parameters()]
        held = [tensor for model in found for tensor in (*model.parameters(), *model.buffers())]
        states = [state for optimizer in self._records for state in optimizer.state.values() if isinstance(state, dict)]
        held += [value for state in states for value in state.values() if isinstance(value, torch.Tensor)]
        return {
            "step": self.step(),
            "layout": zlib.crc32(repr(layout).encode()),
            "weights": weight_checks.digest(self.trained),
            "local": weight_checks.digest(self.models.local) if self.models.local else None,
            "bytes": sum(tensor.numel() * tensor.element_size() for tensor in held),
        }

    def document(self, doubts: list[str]) -> dict[str, Any]:
        """The contents of the rescued file, with the supervisor's `doubts` among ours."""
        step, plain = self.step(), Copier()
        doubts = [*doubts, *weight_checks.doubts(self._records, self._ahead), *self._doubts()]
        settings = [Settings(optimizer, record, step, self._ahead) for optimizer, record in self._records.items()]
        try:
            parts = {
                "model": [plain(model.state_dict()) for model in self.models.found],
                "optimizer": [plain(each.optimizer_state()) for each in settings],
                "scheduler": [state for each in settings for state in each.scheduler_states(plain)],
                "scaler": [plain(scaler.state_dict()) for scaler in self._scalers],
            }
        except NotPlain as error:
            raise Refusal(f"its state holds a {error}, which `weights_only=True` cannot load") from None
        document: dict[str, Any] = {"hangdog": VERSION, "step": step}
        document.update({name: states[0] for name, states in parts.items() if states})
        document.update({f"{name}s": states for name, states in parts.items() if len(states) > 1})
        if self.models.loose:
            document["parameters"] = plain(self.models.loose)
        doubts += [doubt for each in settings for doubt in each.doubts]
        always = "random generators and the position in the data are not saved"
        return {**document, "approximate": list(dict.fromkeys([always, *filter(None, doubts)]))}

    def _doubts(self) -> list[str]:
        records = self._records.items()
        doubts = {
            "buffers, such as BatchNorm's statistics, may be from a later forward pass": any(
                next(model.buffers(), None) is not None for model in self.models.found
            ),
            "the job wrote to some weights after that step": any(
                not record.updating and steps.versions(optimizer) != record.versions for optimizer, record in records
            ),
            "the scaler may be one update behind": any(scaler._per_optimizer_states for scaler in self._scalers),
            "a scheduler that is not torch's is not saved": any(
                "initial_lr" in optimizer.param_groups[0] and not steps.schedulers(optimizer) and not record.wrapped
                for optimizer, record in records
            ),
            "`step` does not allow for the state that the job loaded while it trained": any(
                record.reloaded and self._own_count(optimizer) is None for optimizer, record in records
            ),
            "trained tensors that are in no module are under `parameters`": bool(self.models.loose),
        }
        return [doubt for doubt in doubts if doubts[doubt]] + [
            starting_step.origin(each).doubt for each in self._records
        ]
