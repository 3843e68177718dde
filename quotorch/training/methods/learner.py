"""`MetricLearner`'s way, for fixed features: it chooses its own settings, and has no learning rate."""

from quotorch._util.errors import UserError
from quotorch.training.methods import base


class Learner(base.Method):
    name = "learner"
    summary = "chooses its own settings, and fits to all the data at once"

    def check(self) -> None:
        if self.finetune:
            raise UserError("--method learner can't train a backbone: drop it, or add --no-finetune")
