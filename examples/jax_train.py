"""A JAX model that goes NaN. Start `healthpill serve`, run this, then `healthpill diagnose`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import healthpill
from healthpill.jax import tap


def main() -> None:
    x = np.random.default_rng(0).normal(size=(64, 4)).astype("float32")
    y = (x.sum(axis=1) > 0).astype("float32")

    def loss_of(params: Any, step: Any) -> Any:
        probability = jax.nn.sigmoid(x @ params["kernel"] + params["bias"])
        # Once the model is sure, a probability rounds to 1, and this is the log of zero.
        log_likelihood = y * jnp.log(probability) + (1 - y) * jnp.log(1 - probability)
        tap(client, step, {"probability": probability, "log_likelihood": log_likelihood})
        return -log_likelihood.mean()

    @jax.jit
    def train_step(params: Any, step: Any) -> Any:
        loss, grads = jax.value_and_grad(loss_of)(params, step)
        params = jax.tree.map(lambda weight, grad: weight - 8 * grad, params, grads)
        tap(client, step, {"loss": loss, "grads": grads, "params": params})
        return params, loss

    params = {"kernel": jnp.zeros(4), "bias": jnp.zeros(())}
    with healthpill.Client(run="jax-example") as client:
        for step in range(200):
            params, loss = train_step(params, step)
    print(f"loss: {loss}")


if __name__ == "__main__":
    main()
