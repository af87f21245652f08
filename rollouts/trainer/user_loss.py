"""A user's loss function, checked as it runs, so that a fault in it is never trained on."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollouts.base.errors import InputError
from rollouts.base.user_code import describe, load_function

UserLoss = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""Takes one trajectory's log-probabilities, the sampler's, the advantages and the tokens' ages.
Returns each token's loss."""
_KEY = "train.loss"


def load_loss(name: str) -> UserLoss:
    """Imports "path/to/file.py:name", and tries it on trajectories of three tokens and of one."""
    function, short = load_function(name, _KEY), name.rpartition("/")[2]

    def loss(logprobs: Tensor, sampled: Tensor, advantages: Tensor, ages: Tensor) -> Tensor:
        given = f"for a trajectory of {len(logprobs):,} tokens"
        try:
            returned = function(logprobs, sampled.clone(), advantages.clone(), ages.clone())
            is_shaped = isinstance(returned, Tensor) and returned.shape == logprobs.shape
            if is_shaped and returned.requires_grad:
                [gradient] = torch.autograd.grad(returned.sum(), logprobs, retain_graph=True)
        except Exception as error:
            raise InputError(f"{_KEY}: {describe(short, error)}, {given}.") from error
        if not is_shaped:
            what = f"shape {[*returned.shape]}" if isinstance(returned, Tensor) else type(returned)
            raise InputError(f"{_KEY}: {short} returned {what} {given}. Return each token's loss.")
        if not returned.requires_grad:
            raise InputError(
                f"{_KEY}: {short} has no gradient. Compute it from its first argument."
            )
        is_finite = returned.isfinite().all() and gradient.isfinite().all()
        if not is_finite and (logprobs + advantages).isfinite().all():
            raise InputError(f"{_KEY}: {short} or its gradient is NaN or infinite {given}.")
        losses: Tensor = returned
        return losses

    with torch.device("cpu"):
        for count, advantage in ((3, 1.0), (3, 0.0), (1, -1.0)):
            sampled, ages = torch.tensor([-0.1, -2.0, -9.0])[:count], torch.arange(count).flip(0)
            logprobs = (sampled - 0.1 * ages).requires_grad_()
            loss(logprobs, sampled, torch.full([count], advantage), ages)
    return loss
