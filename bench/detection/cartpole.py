"""Agents that balance a pole on a cart. Their losses rise as they get better."""

import copy
import math
import random

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional

from detection.checks import require_above
from detection.loop import Batch, Check, Job
from detection.tabular import perceptron

LONGEST_EPISODE = 200
DISCOUNT = 0.98


class Cart:
    """The equations are those of Barto, Sutton and Anderson (1983)."""

    _state: list[float]
    _steps: int

    def __init__(self) -> None:
        self._reset()

    def observe(self) -> Tensor:
        return torch.tensor([self._state])

    def push(self, action: int) -> bool:
        """Whether the pole fell. The cart then starts again, as it does after a long episode."""
        x, speed, angle, spin = self._state
        sine, cosine = math.sin(angle), math.cos(angle)
        thrust = ((10 if action else -10) + 0.05 * spin**2 * sine) / 1.1
        torque = (9.8 * sine - cosine * thrust) / (2 / 3 - 0.05 * cosine**2 / 1.1)
        changes = (speed, thrust - 0.05 * torque * cosine / 1.1, spin, torque)
        self._state = [now + 0.02 * rate for now, rate in zip(self._state, changes, strict=True)]
        self._steps += 1
        has_fallen = abs(x) > 2.4 or abs(angle) > 0.21
        if has_fallen or self._steps == LONGEST_EPISODE:
            self._reset()
        return has_fallen

    def _reset(self) -> None:
        self._state = (0.1 * torch.rand(4) - 0.05).tolist()
        self._steps = 0


def _balances(model: nn.Module) -> Check:
    """A random policy drops the pole every 22 steps."""

    def check(losses: list[float]) -> None:
        cart = Cart()
        model.requires_grad_(False)
        falls = sum(cart.push(int(model(cart.observe())[0, :2].argmax())) for _ in range(1000))
        require_above("the steps between falls", 1000 / (1 + falls), 50)

    return check


def cartpole_dqn() -> Job:
    model = perceptron(4, 2, nn.ReLU)
    target_model = copy.deepcopy(model)
    cart, chance = Cart(), random.Random(torch.initial_seed())
    replay: list[tuple[Tensor, ...]] = []

    @torch.no_grad()
    def batch() -> Batch:
        for _ in range(2 if replay else 200):
            state = cart.observe()
            explores = chance.random() < max(0.05, 1 - job.step / 1000)
            action = chance.randrange(2) if explores else int(model(state).argmax())
            goes_on = torch.tensor([not cart.push(action)])
            replay.append((state, torch.tensor([action]), goes_on, cart.observe()))
        if job.step % 50 == 0:
            target_model.load_state_dict(model.state_dict())
        states, actions, goes_on, later = map(
            torch.cat, zip(*chance.sample(replay, 64), strict=True)
        )
        return states, (actions, 1 + DISCOUNT * goes_on * target_model(later).amax(-1))

    def criterion(values: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        actions, expected = target
        return functional.smooth_l1_loss(values.gather(1, actions[:, None])[:, 0], expected)

    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    job = Job(model, optimizer, batch, criterion, 2000, _balances(model))
    return job


def cartpole_ppo() -> Job:
    """The model gives the actions' logits, and then the state's value."""
    model = perceptron(4, 3, nn.Tanh)
    cart = Cart()
    rollout: list[Tensor] = []

    @torch.no_grad()
    def collect() -> list[Tensor]:
        steps = []
        for _ in range(256):
            state = cart.observe()
            output = model(state)
            policy = Categorical(logits=output[:, :2])
            action = policy.sample()
            steps.append(
                (state, action, policy.log_prob(action), output[:, 2], cart.push(int(action)))
            )
        states, actions, log_chances, values, falls = zip(*steps, strict=True)
        returns = [values[-1]]
        for has_fallen in reversed(falls):
            returns.append(0.1 + DISCOUNT * (not has_fallen) * returns[-1])
        return list(map(torch.cat, (states, actions, log_chances, values, returns[:0:-1])))

    def batch() -> Batch:
        if job.step % 16 == 0:
            rollout[:] = collect()
        rows = torch.randperm(256)[:64]
        states, *target = (part[rows] for part in rollout)
        return states, target

    def criterion(output: Tensor, target: list[Tensor]) -> Tensor:
        actions, log_chances, values, returns = target
        advantages = functional.layer_norm(returns - values, returns.shape)
        ratios = (Categorical(logits=output[:, :2]).log_prob(actions) - log_chances).exp()
        gain = torch.min(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
        return 0.5 * functional.mse_loss(output[:, 2], returns) - gain.mean()

    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    job = Job(model, optimizer, batch, criterion, 480, _balances(model), max_norm=0.5)
    return job
