"""A hand-written JAX loop with Adam, and the bugs to plant in it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import healthpill
from detection import checks
from detection.checks import final_level, require_below
from detection.runs import Trial

SHAPES = {"first": (8, 32), "second": (32, 32), "head": (32, 1)}
RATE = 4e-3


def _loss(params: Any, batch: Any) -> Any:
    x = batch["x"]
    for name in ("first", "second"):
        x = jax.nn.gelu(x @ params[name]["kernel"] + params[name]["bias"])
    return jnp.mean((x @ params["head"]["kernel"] + params["head"]["bias"] - batch["y"]) ** 2)


@jax.jit
def _step(params: Any, moments: Any, batch: Any, rate: float, count: int) -> Any:
    def updated(weight: Any, mean: Any, square: Any) -> Any:
        deviation = jnp.sqrt(square / (1 - 0.99**count))
        return weight - rate * mean / (1 - 0.9**count) / (deviation + 1e-8)

    loss, grads = jax.value_and_grad(_loss)(params, batch)
    means = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, moments[0], grads)
    squares = jax.tree.map(lambda square, grad: 0.99 * square + 0.01 * grad**2, moments[1], grads)
    return loss, grads, jax.tree.map(updated, params, means, squares), (means, squares)


def _batch(seed: int, step: int) -> dict[str, Any]:
    random = np.random.default_rng([seed, step])
    x = random.normal(size=(64, 8))
    y = np.sin(x[:, :1]) + 0.5 * x[:, 1:2] + 0.3 * random.normal(size=(64, 1))
    return {"x": x.astype("f4"), "y": y.astype("f4")}


def _initial_params(seed: int) -> Any:
    random = np.random.default_rng(seed)
    return {
        name: {
            "kernel": random.normal(0, inputs**-0.5, (inputs, outputs)).astype("f4"),
            "bias": np.zeros(outputs, "f4"),
        }
        for name, (inputs, outputs) in SHAPES.items()
    }


def jax_regression(trial: Trial, fault: str | None, at: int, steps: int) -> None:
    params = _initial_params(trial.seed)
    moments = (jax.tree.map(np.zeros_like, params),) * 2
    with healthpill.Client(logdir=trial.logdir, run=trial.name) as client:
        for step in range(steps):
            active = fault if step >= at else None
            batch = _batch(trial.seed, at if active == "reused_key" else step)
            if active == "wrong_units" and step == at:
                batch["y"] *= 10
            rate = RATE * {"rate_jump": 500, "tiny_rate": 1e-5}.get(active or "", 1)
            loss, grads, updated, moments = _step(params, moments, batch, rate, step + 1)
            if active == "dropped_update":
                updated["second"] = params["second"]
            params = updated
            client.log(step, {"batch": batch, "loss": loss, "grads": grads, "params": params})
            client.log(step, {"learning_rate": rate})
            trial.losses.append(float(loss))

    if fault == "rate_jump":
        checks.require_divergence(trial.losses, at)
    elif fault == "wrong_units":
        checks.require_recovered_spike(trial.losses, at)
    elif fault == "tiny_rate":
        checks.require_no_progress(trial.losses)
    elif fault == "reused_key":
        require_below("the loss on the memorized batch", trial.losses[-1], 0.05)
    else:
        require_below("the final loss", final_level(trial.losses), 0.2)
