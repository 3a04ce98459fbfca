"""What the op log must know of each of PyTorch's functions, by the name that it is called by."""

import re
from dataclasses import dataclass


def _matcher(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# They give no tensor that could be bad, or belong to an optimizer.
_IGNORED = _matcher(
    r"size|dim|numel|stride|item|tolist|numpy|data_ptr|len|bool|hash|repr|format|set|requires_grad",
    r"is_?\w+|[gl][et]|eq|ne|any|all|arg\w+|logical_\w+|(foreach|fused|amp)_\w+|set_grad_enabled",
    r"register_\w+|retain_grad|deepcopy|reduce_ex|record_\w+|share_memory",
)
# The result has the operand's values, and so its pill.
_ALIASES = _matcher(
    r"view(_as)?|reshape(_as)?|(un)?flatten|(un)?squeeze|expand(_as)?|t|transpose|permute|movedim",
    r"swap\w+|contiguous|clone|detach|m?T|data",
)
# The result has some of the operands' values.
_MOVES = _matcher(
    r"getitem|select|narrow|index_select|gather|take\w*|chunk|split\w*|unbind|(con)?cat\w*",
    r"\w?stack|repeat\w*|tile|roll|flip|pad|tri[lu]|diag\w*|cpu|cuda|pin_memory",
)
# In place, they overwrite a part of the first operand and compute nothing.
_WRITES = _matcher(r"setitem|copy|fill|zero|index_(put|copy|fill)|masked_scatter")
_ARITHMETIC = _matcher(r"add|sub|mul|(true_?|floor_?)?div(ide)?|pow|f?mod|remainder")
# Their derivatives can be non-finite where the gradient that comes in is not.
_SINGULAR = _matcher(
    r"r?sqrt|log(2|10|1p|it|det)?|slogdet|xlogy|kl_div|(float_)?pow(er)?|(true_?)?div(ide)?",
    r"reciprocal|exp(2|m1)?|a(rc)?(cosh?|sin|tanh|tan2)|erfinv|angle|hypot|(std|std_mean)",
    r"(vector_|matrix_)?norm|normalize|cosine_similarity|c?dist|pairwise_distance",
    r"logsumexp|logaddexp|logcumsumexp|eig(h|vals|valsh)?|svd(_lowrank)?|pca_lowrank",
)
# They can keep a non-finite value from their result. Its gradient is then zero.
_HIDES = _matcher(r"where|masked_(fill|select)|nan_to_num|nan(mean|sum)|getitem|setitem")
# Their derivatives multiply by an operand or by the result, and 0 times NaN is NaN.
_CARRIES = _matcher(r"mul|pow|square|(log_)?softmax|tanh|sigmoid|\w+_loss|\w*cross_entropy\w*")
_TAKES_LABELS = _matcher(r"cross_entropy|nll_loss")
_COMPARES_WITH_TARGET = _matcher(r"(binary_)?cross_entropy\w*|(nll|mse|l1|smooth_l1|huber)_loss")
_SWAPPED = {"rsub": "sub", "rdiv": "div", "rtruediv": "div", "rpow": "pow", "rmatmul": "matmul"}


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    is_in_place: bool
    is_swapped: bool  # As in `1 / x`, which is called as a method of x.
    is_alias: bool
    is_write: bool
    is_move: bool
    is_arithmetic: bool  # Then an integer argument is an operand, and no axis or size.
    is_singular: bool
    hides: bool
    carries: bool
    takes_labels: bool
    compares_with_target: bool  # Its first two arguments are a prediction and a target.


# These give a scalar's value, or tell whether it is finite.
READS_NUMBER = frozenset(("item", "__float__"))
TESTS_FINITENESS = frozenset(("isnan", "isinf", "isfinite"))


def _describe(called: str) -> Function | None:
    if called == "__float__":
        return None
    called = called.partition(".")[0]  # One of torch.ops has its overload in its name.
    name = re.sub(r"^(special|linalg)_", "", called.strip("_"))
    is_operator = called.startswith("__")
    is_in_place = called.endswith("_") and not is_operator
    if is_operator and ((_ARITHMETIC.fullmatch(name[1:]) and name[0] == "i") or name == "setitem"):
        name, is_in_place = name.removeprefix("i"), True
    if _IGNORED.fullmatch(name):
        return None
    is_swapped = name in _SWAPPED
    name = _SWAPPED.get(name, name)
    is_write = is_in_place and bool(_WRITES.fullmatch(name))
    return Function(
        name,
        is_in_place,
        is_swapped,
        is_alias=bool(_ALIASES.fullmatch(name)) and not is_in_place,
        is_write=is_write,
        is_move=is_write or bool(_MOVES.fullmatch(name)),
        is_arithmetic=bool(_ARITHMETIC.fullmatch(name)),
        is_singular=bool(_SINGULAR.fullmatch(name)),
        hides=bool(_HIDES.fullmatch(name)),
        carries=bool(_CARRIES.fullmatch(name)),
        takes_labels=bool(_TAKES_LABELS.fullmatch(name)),
        compares_with_target=bool(_COMPARES_WITH_TARGET.fullmatch(name)),
    )


class _Functions(dict[str, Function | None]):
    def __missing__(self, called: str) -> Function | None:
        function = self[called] = _describe(called)
        return function


# None for a function that is not noted.
FUNCTIONS = _Functions()
