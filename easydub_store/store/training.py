"""Running unlearning methods."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from easydub_store._base.arguments import as_list, check_count
from easydub_store._base.extras import require
from easydub_store.storage.backends import Location
from easydub_store.store.base import Base, Numbers

if TYPE_CHECKING:
    pass


class Training(Base):
    def unlearn(
        self,
        method: str | Callable[..., Any],
        forget_set: int,
        n_models: int,
        *,
        name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        epoch: Numbers = None,
        seed: int = 0,
        data: Location | None = None,
        checkpoints: Location | None = None,
        device: str | None = None,
    ) -> None:
        """Run a baseline method, or your own function, from the lowest `n_models` pretrain checkpoints.

        The given epochs, by default the last, are appended model by model. Run again, it resumes.
        """
        require("torch", "train")
        from easydub_store.train.chosen_method import Method
        from easydub_store.train.unlearn import unlearn

        check_count("n_models", n_models)
        check_count("seed", seed, least=0)
        chosen = Method.of(method, name, settings or {})
        base = self._latest()
        number = base.check_forget_set(forget_set)
        self._catalog = unlearn(base, chosen, number, n_models, as_list(epoch), seed, data, checkpoints, device)
