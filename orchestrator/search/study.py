"""Wraps an Optuna study to suggest hyperparameters in batches, without duplicates."""

import itertools
import json
import logging
import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.grid.config import Range, SearchConfig
from orchestrator.grid.search import Space
from orchestrator.store.filesystem import Store
from orchestrator.store.tables import upsert_rows
from trainables.settings import to_canonical_json

_MAX_SAMPLER_ATTEMPTS = 20

Hyperparameters = dict[str, Any]

log = logging.getLogger(__name__)


class Study:
    def __init__(self, space: Space, search: SearchConfig) -> None:
        import optuna

        sampler = optuna.samplers.TPESampler(seed=search.seed, n_startup_trials=search.together)
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)  # `create_study` logs a random name.
        self._study = optuna.create_study(sampler=sampler, direction="minimize")
        optuna.logging.set_verbosity(verbosity)
        self._space, self._batch_size = space, search.together
        self._random = random.Random(search.seed)
        size = math.prod(len(v) if isinstance(v, list) else math.inf for v in space.values())
        self._is_exhaustive, self._trial_count = size <= search.trials, min(size, search.trials)
        self._pending: dict[str, tuple[Hyperparameters, Any]] = {}
        self.results: list[tuple[Hyperparameters, float]] = []
        self._list_sizes = {key: len(v) for key, v in space.items() if isinstance(v, list)}
        if self._is_exhaustive:  # Results cannot change the trials, so they form a single batch.
            for indices in itertools.product(*map(range, self._list_sizes.values())):
                self._study.enqueue_trial(dict(zip(self._list_sizes, indices, strict=True)))

    def suggest_batch(self) -> list[Hyperparameters]:
        """Return the next hyperparameters, or [] once `trials` or the search space is exhausted."""
        count = self._trial_count - len(self.results)
        for _ in range(int(count if self._is_exhaustive else min(count, self._batch_size))):
            self._suggest_new_trial()
        return [params for params, _ in self._pending.values()]

    def _suggest_new_trial(self) -> None:
        completed = {to_canonical_json(params) for params, _ in self.results}
        for attempt in range(50 * _MAX_SAMPLER_ATTEMPTS):
            if attempt >= _MAX_SAMPLER_ATTEMPTS:  # The sampler has converged and only repeats.
                self._study.enqueue_trial(self._sample_random_indices())
            trial = self._study.ask()
            params = {key: _suggest_value(trial, key, v) for key, v in self._space.items()}
            if (text := to_canonical_json(params)) not in completed and text not in self._pending:
                self._pending[text] = params, trial
                return
            self._discard_trial(trial)

    def _sample_random_indices(self) -> dict[str, int]:
        return {key: self._random.randrange(size) for key, size in self._list_sizes.items()}

    def _discard_trial(self, trial: Any) -> None:
        from optuna.trial import TrialState

        self._study.tell(trial, state=TrialState.FAIL)

    def record_risks(self, risks: Sequence[float]) -> None:
        """Record `risks` for the last suggested batch. A non-finite risk is recorded as inf."""
        for (params, trial), risk in zip(self._pending.values(), risks, strict=True):
            risk = risk if math.isfinite(risk) else math.inf
            self._study.tell(trial, risk)
            self.results.append((params, risk))
        self._pending = {}

    @property
    def best_params(self) -> Hyperparameters:
        return min(self.results, key=lambda result: result[1])[0]

    def build_search_rows(self, subject: str, config: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [
            {
                "subject": subject,
                "config": to_canonical_json(config),
                "trial": number,
                "setting": to_canonical_json(params),
                "validation_risk": risk,
                "chosen": params is self.best_params,
            }
            for number, (params, risk) in enumerate(self.results)
        ]


def _suggest_value(trial: Any, key: str, values: Range | list[Any]) -> Any:
    if isinstance(values, list):  # Sample an index, so that the sampler uses the list's order.
        return values[trial.suggest_int(key, 0, len(values) - 1)]
    value = trial.suggest_float(key, values.low, values.high, log=values.low > 0)
    return min(max(float(f"{value:.3g}"), values.low), values.high)


def save_search_results(store: Store, rows: Sequence[dict[str, Any]]) -> None:
    """Write `rows` to `searches`, replacing earlier rows with the same subject and config."""
    if not rows:
        return
    upsert_rows(store, "searches", rows, key=("subject", "config"))
    for row in filter(lambda row: row["chosen"], rows):
        config = json.loads(row["config"])
        shape = "".join(f" {key}{config[key]}" for key in "mlh" if key in config)
        log.info("Chose %s for %s, %s%s.", row["setting"], row["subject"], config["task"], shape)
