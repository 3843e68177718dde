"""The ways to train. To add one, write its file and list it here."""

from quotorch.training.methods.base import Method
from quotorch.training.methods.batch import Batch
from quotorch.training.methods.episodic import Episodic
from quotorch.training.methods.learner import Learner
from quotorch.training.methods.two_stream import TwoStream

METHODS: list[type[Method]] = [Learner, Batch, TwoStream, Episodic]
