"""The loss of stage 1."""

from torch import Tensor

from priming.core.losses.objectives import Matched


def reconstruction_loss(prediction: Tensor, target: Tensor, weight: Tensor, adaptive: bool) -> Matched:
    """The batch mean of each sample's squared error times its `weight [batch]`.

    With `adaptive`, each error is first divided by its own detached value. The loss then stays near 1
    however well the model does, so the stats hold the plain `mse`.
    """
    error = (prediction.to(target.dtype) - target).square().flatten(1).mean(1)
    term = error / (error.detach() + 1e-4) if adaptive else error
    return Matched((weight * term).mean(), {"mse": error.detach().mean()})
