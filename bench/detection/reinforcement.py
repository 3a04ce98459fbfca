"""Agents that learn to walk to the centre of a plane. A step's reward is minus the distance."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.nn import functional

from detection.checks import require_above
from detection.loop import Batch, Check, Job
from detection.tabular import perceptron

MOVES = 0.25 * torch.tensor([[1, 0], [-1, 0], [0, 1], [0, -1]])
EPISODE_STEPS = 5
DISCOUNT = 0.8

Policy = Callable[[Tensor], Tensor]


@torch.no_grad()
def _episodes(policy: Policy, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """States, actions and rewards, by time and then episode."""
    states, actions = [2 * torch.rand(count, 2) - 1], []
    for _ in range(EPISODE_STEPS):
        actions.append(policy(states[-1]))
        states.append(states[-1] + MOVES[actions[-1]])
    visited = torch.stack(states)
    return visited[:-1], torch.stack(actions), -visited[1:].norm(dim=-1)


def _returns(rewards: Tensor) -> Tensor:
    return rewards.flip(0).cumsum(0).flip(0)


def _walks_to_centre(model: nn.Module) -> Check:
    """A random walk's mean reward is -0.85."""

    def check(losses: list[float]) -> None:
        _, _, rewards = _episodes(lambda state: model(state)[:, : len(MOVES)].argmax(-1), 500)
        require_above("the mean reward", rewards.mean().item(), -0.45)

    return check


def reinforce() -> Job:
    model = perceptron(2, len(MOVES), nn.Tanh)

    def batch() -> Batch:
        states, actions, rewards = _episodes(lambda x: Categorical(logits=model(x)).sample(), 16)
        returns = _returns(rewards)
        return states, (actions, returns - returns.mean(1, keepdim=True))

    def criterion(logits: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        actions, advantages = target
        return -(Categorical(logits=logits).log_prob(actions) * advantages).mean()

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    return Job(model, optimizer, batch, criterion, 200, _walks_to_centre(model))


def actor_critic() -> Job:
    """The model gives the actions' logits, and then the state's value."""
    model = perceptron(2, len(MOVES) + 1, nn.Tanh)

    def act(states: Tensor) -> Tensor:
        return Categorical(logits=model(states)[:, :-1]).sample()

    def batch() -> Batch:
        states, actions, rewards = _episodes(act, 16)
        return states, (actions, _returns(rewards))

    def criterion(output: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        actions, returns = target
        policy, advantages = Categorical(logits=output[..., :-1]), returns - output[..., -1]
        policy_loss = -policy.log_prob(actions) * advantages.detach() - 0.01 * policy.entropy()
        return policy_loss.mean() + 0.5 * advantages.square().mean()

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    return Job(model, optimizer, batch, criterion, 200, _walks_to_centre(model), max_norm=0.5)


def dqn() -> Job:
    """The loss leaps each time that the target network is replaced."""
    model = perceptron(2, len(MOVES), nn.ReLU)
    target_model = copy.deepcopy(model)
    explored = _episodes(lambda states: torch.randint(len(MOVES), (len(states),)), 500)
    replay = [part.flatten(0, 1) for part in explored]

    def batch() -> Batch:
        if job.step % 50 == 0:
            target_model.load_state_dict(model.state_dict())
        rows = torch.randint(len(replay[0]), (64,))
        states, actions, rewards = (part[rows] for part in replay)
        with torch.no_grad():
            future = target_model(states + MOVES[actions]).amax(-1)
        return states, (actions, rewards + DISCOUNT * future)

    def criterion(values: Tensor, target: tuple[Tensor, Tensor]) -> Tensor:
        actions, expected = target
        return functional.smooth_l1_loss(values.gather(1, actions[:, None])[:, 0], expected)

    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    job = Job(model, optimizer, batch, criterion, 400, _walks_to_centre(model))
    return job
