"""Several models on one device: which may be loaded together, and the context that each one has.

Each model has a fixed *room*, the most that one of its requests may need. Models may be loaded together if their
weights and the largest of their rooms fit. So any request can finish while the others wait, and no model ever has to
be unloaded under a request.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from maskloop import limits
from maskloop.sizing.context import Context, choose_context
from maskloop.sizing.plan import Plan, setting


@dataclass(frozen=True)
class ModelSize:
    weights: int
    room: int
    loading: int = 0
    """What a load takes beside the weights, and gives back."""


def fit_together(sizes: Collection[ModelSize], memory: int, in_use: int = 0) -> bool:
    """`in_use` is what their requests and a load need at this moment."""
    return sum(size.weights for size in sizes) + max([in_use, *(size.room for size in sizes)]) <= memory


@dataclass(frozen=True)
class Candidate:
    """What is known of a model before it loads."""

    plan: Plan
    weights: int
    loading: int
    logits: int
    context: int | None
    """The context that its operator asked for."""
    image_bytes: int = 0
    """What a request takes for a phone's photo, if the model sees images."""

    def context_in(self, room: int) -> Context:
        """Raises `ContextError`."""
        cache, for_cache = self.plan.cache, max(int((room - self._beside_cache) / limits.ROOM_FACTOR), 0)
        fit = cache.fit(for_cache) if cache else None
        chosen = choose_context(window=self.plan.window, fit=fit, override=self.context, setting=setting())
        return chosen or Context(limits.DEFAULT_CONTEXT, "auto-fallback", "nothing is known of this model's size")

    def least_room(self, memory: int) -> int:
        """The room for its shortest context, and for its load. A model whose cache is unknown is loaded alone."""
        if self.plan.cache is None:
            return memory
        cache_bytes = self.plan.cache.bytes(self.context_in(0).tokens)
        return max(int(cache_bytes * limits.ROOM_FACTOR) + self._beside_cache, self.loading)

    @property
    def _beside_cache(self) -> int:
        return limits.ROOM_LOGITS * 4 * self.logits + self.image_bytes


def size_together(models: Sequence[Candidate], memory: int) -> list[tuple[ModelSize, Context]]:
    """A model's room is what is left beside as many of the others as can be loaded with it, the heaviest first. Two
    models that fit with their shortest contexts are therefore never kept apart by an automatic one."""
    least = [model.least_room(memory) for model in models]
    heaviest_first = sorted(range(len(models)), key=lambda index: -models[index].weights)
    sized = []
    for own, model in enumerate(models):
        weights, needed = model.weights, least[own]
        for other in heaviest_first:
            if other != own and weights + models[other].weights + max(needed, least[other]) <= memory:
                weights, needed = weights + models[other].weights, max(needed, least[other])
        room = max(memory - weights, 0)
        sized.append((ModelSize(model.weights, room, min(model.loading, room)), model.context_in(room)))
    return sized
