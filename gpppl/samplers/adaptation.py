"""Adaptation of the Hamiltonian step size, separate from the transition that uses it."""

from dataclasses import dataclass

import numpy as np

from gpppl.samplers import tuning
from gpppl.utils.types import Array


@dataclass(slots=True)
class StepSizeAdaptation:
    """Robbins-Monro updates of the log step size toward `tuning.TARGET_ACCEPTANCE`."""

    step_size: float = tuning.INITIAL_STEP_SIZE
    update_count: int = 0

    def update_step_size(self, acceptance_probabilities: Array) -> None:
        """Adapt to one trajectory per walker. More walkers allow a higher learning rate."""
        self.update_count += 1
        rate = 1.2 * acceptance_probabilities.size**0.25 / (self.update_count + 3) ** 0.6
        error = acceptance_probabilities.mean() - tuning.TARGET_ACCEPTANCE
        self.step_size = min(self.step_size * np.exp(rate * error), tuning.MAX_STEP_SIZE)
