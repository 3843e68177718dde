import pytest
import torch

from quotorch.losses import TripletLoss
from quotorch.training.loop import Objective, TrainingWarning, train_epochs


def train_once(inputs, labels):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.SGD(model.parameters())
    return list(train_epochs(Objective(model, TripletLoss()), [(inputs, labels)], optimizer, epochs=1))


def test_training_reports_what_keeps_it_from_learning():
    with pytest.warns(TrainingWarning, match="no batch had a positive pair"):
        train_once(torch.randn(4, 3), torch.arange(4))
    with pytest.warns(TrainingWarning, match="collapsed"):
        train_once(torch.ones(4, 3), torch.arange(4) // 2)
    with pytest.raises(ValueError, match="diverged in epoch 1"):
        train_once(torch.full((4, 3), torch.nan), torch.arange(4) // 2)
