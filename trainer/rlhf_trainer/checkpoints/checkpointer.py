"""A phase's checkpoints: when to save one, which to resume from, and which to prune."""

import logging
import time
from collections.abc import Mapping

from rlhf_api.outcomes import InvalidData
from rlhf_api.runs import PhaseRequest
from rlhf_trainer.checkpoints.files import find_damage, read_checkpoint, write_checkpoint
from rlhf_trainer.checkpoints.state import Stateful
from rlhf_trainer.runtime.ranks import Ranks
from rlhf_trainer.storage.fence import Fence

logger = logging.getLogger(__name__)


class Checkpointer:
    """Call each method on every rank. Only the leader has the fence."""

    def __init__(
        self, request: PhaseRequest, states: Mapping[str, Stateful], ranks: Ranks, fence: Fence | None
    ) -> None:
        self._folder, self._settings = request.folder, request.spec.checkpoint
        self._states, self._ranks, self._fence = states, ranks, fence
        self._saved_at = time.monotonic()
        self.saved_step = 0

    def resume(self) -> None:
        damaged: dict[int, str] = {}
        for step in self._ranks.from_leader(self._folder.checkpoint_steps):
            if damage := find_damage(self._folder.checkpoint(step), self._ranks):
                damaged[step] = damage
                continue
            read_checkpoint(self._folder.checkpoint(step), self._states)
            self.saved_step = step
            break
        if damaged and not self.saved_step:
            causes = "; ".join(f"step-{step}: {damage}" for step, damage in damaged.items())
            raise InvalidData(
                f"No checkpoint in {self._folder.checkpoints} can be loaded ({causes}). "
                "Restore one, or delete that folder to start the phase again."
            )
        if self._fence and self.saved_step:
            for step, damage in damaged.items():
                logger.warning(f"The checkpoint of step {step} is damaged ({damage}); using step {self.saved_step}.")
                self._fence.remove(self._folder.checkpoint(step))
            self._prune(self._fence)  # keep may have been lowered to make room
            logger.info(f"Resuming after step {self.saved_step}.")

    def is_due(self, step: int) -> bool:
        """By this rank's clock, so the ranks must still agree."""
        every = self._settings.every_steps
        return (
            bool(every and step % every == 0) or time.monotonic() >= self._saved_at + self._settings.every_minutes * 60
        )

    def save(self, step: int) -> float | None:
        """Returns the seconds that it took, or None if this step is safe already."""
        if step == self.saved_step:
            return None
        started, fence = time.monotonic(), self._fence
        if fence:
            (staged := fence.new_path()).mkdir()
        staged = self._ranks.from_leader(lambda: staged)
        write_checkpoint(staged, self._states, self._ranks)
        if fence:
            self._folder.checkpoints.mkdir(exist_ok=True)
            fence.publish(staged, self._folder.checkpoint(step))
            self._prune(fence)
        # A rank that ended now would have torchrun kill the leader before it has published.
        self._ranks.barrier()
        self.saved_step, self._saved_at = step, time.monotonic()
        return self._saved_at - started

    def _prune(self, fence: Fence) -> None:
        for old in self._folder.checkpoint_steps()[self._settings.keep :]:
            fence.remove(self._folder.checkpoint(old))


Keeper = Checkpointer  # the released name
