"""Names for a model's layers, weights and optimizer state: their paths from the model."""

from collections.abc import Iterator
from typing import Any

import keras

DATA = ("input", "target", "sample_weight")
LOSS = "loss"
MEAN_LOSS = "mean_loss"
_OUTPUT = "output"


class Names:
    """A name is kept once given, and is given only once. Keras's own paths may repeat."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._taken = {*DATA, LOSS, MEAN_LOSS}
        self._names: dict[int, tuple[str, object]] = {}  # The object keeps its id in use.
        self.layers: list[Any] = []
        self.weights: list[Any] = []
        self._is_complete = False

    def __getitem__(self, layer_or_variable: object) -> str:
        return self._names[id(layer_or_variable)][0]

    def __contains__(self, layer_or_variable: object) -> bool:
        return id(layer_or_variable) in self._names

    def update(self) -> None:
        """Layers and weights may come into being as late as the first step."""
        if not self._is_complete:
            self._visit(self._model, "", set())

    def settle(self) -> None:
        """After a whole step there is nothing more to find."""
        self.update()
        self._is_complete = True

    def optimizer_state(self, optimizer: Any) -> Iterator[tuple[Any, str | None]]:
        """Names its variables. Each comes with the name of the weight that it is for, if any."""
        by_prefix: dict[str, list[str]] = {}
        for weight in self.weights:
            by_prefix.setdefault(weight.path.replace("/", "_"), []).append(self[weight])
        for variable in optimizer.variables:
            # Keras calls it the weight's path and then its kind, all joined by underscores.
            prefix = variable.name
            while prefix and prefix not in by_prefix:
                prefix = prefix.rpartition("_")[0]
            kind = variable.name.removeprefix(f"{prefix}_")
            free = (name for name in by_prefix.get(prefix, ()) if self._may(variable, name, kind))
            owner = next(free, None)
            self._give(variable, f"{owner or optimizer.name}/{kind}")
            yield variable, owner

    def _may(self, variable: object, owner: str, kind: str) -> bool:
        name = f"{owner}/{kind}"
        return self[variable] == name if variable in self else name not in self._taken

    def _visit(self, layer: Any, path: str, visited: set[int]) -> None:
        visited.add(id(layer))
        if self._give(layer, path or _OUTPUT):
            self.layers.append(layer)
        prefix = f"{self[layer]}/" if path else ""
        for child in _children(layer):
            if id(child) not in visited:
                self._visit(child, prefix + child.name, visited)
        for weight in layer.weights:
            if self._give(weight, prefix + weight.name):
                self.weights.append(weight)

    def _give(self, thing: object, wanted: str) -> bool:
        if thing in self:
            return False
        name, count = wanted, 1
        while name in self._taken:
            count += 1
            name = f"{wanted}#{count}"
        self._taken.add(name)
        self._names[id(thing)] = (name, thing)
        return True


def optimizers_of(model: Any) -> list[Any]:
    """A model with its own `train_step` may have several."""
    found = (each for each in vars(model).values() if isinstance(each, keras.Optimizer))
    return list({id(optimizer): optimizer for optimizer in found}.values())


def inner(optimizer: Any) -> Any:
    """The one that updates the weights, which a loss scaler wraps."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def _children(layer: Any) -> list[Any]:
    if isinstance(layer, keras.Model):
        return list(layer.layers)
    return list(layer._flatten_layers(include_self=False, recursive=False))
