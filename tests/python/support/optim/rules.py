"""The optimizers' formulas in float64, with a bound on what a narrower type may make of them."""

import numpy as np

_DECAYING = {"eps": 0.1, "weight_decay": 0.3, "initial_accumulator_value": 0.6}
# Each has a large eps and unusual rates, so that a hyperparameter in the wrong place shows.
RULES = {
    "sgd": ("SGD", {}),
    "decay": ("SGD", {"weight_decay": 0.3}),
    "momentum": ("SGD", {"momentum": 0.7, "weight_decay": 0.2}),
    "adagrad": ("Adagrad", {"eps": 0.1}),
    "rowwise": ("RowwiseAdagrad", {"eps": 0.1}),
    "adam": ("Adam", {"betas": (0.6, 0.9), "eps": 0.1, "decoupled_decay": 0.2}),
    "adagrad_decay": ("Adagrad", _DECAYING),
    "rowwise_decay": ("RowwiseAdagrad", _DECAYING),
    "rowwise_adam": ("RowwiseAdam", {"betas": (0.6, 0.9), "eps": 0.1, "decoupled_decay": 0.2}),
    "ftrl": ("Ftrl", {"l1": 1.5, "l2": 0.3, "beta": 0.7, "initial_accumulator_value": 0.4}),
}
# Each rule's arrays, and what they start as. Those named "row_..." have one number for each row.
STATE = {
    "sgd": {},
    "decay": {},
    "momentum": {"momentum": 0},
    "adagrad": {"sum": 0},
    "rowwise": {"row_sum": 0},
    "adam": {"exp_avg": 0, "exp_avg_sq": 0},
    "adagrad_decay": {"sum": 0.6},
    "rowwise_decay": {"row_sum": 0.6},
    "rowwise_adam": {"exp_avg": 0, "row_exp_avg_sq": 0},
    "ftrl": {"accumulator": 0.4, "linear": 0},
}
# These see a whole row before they write it, and each takes another path on a GPU.
ROW_RULES = ["rowwise", "rowwise_decay", "rowwise_adam"]
FLOAT32_EPS = 2.0**-23


class Bounded:
    """Values, and how far from them a computation may be whose operations each err by `eps`."""

    def __init__(self, values, error, eps):
        self.values, self.error, self.eps = values, error, eps

    def rounded(self, eps):
        return Bounded(self.values, self.error + eps * np.abs(self.values), self.eps)

    def _result(self, values, error):
        return Bounded(values, error, self.eps).rounded(self.eps)

    def __add__(self, other):
        return self._result(self.values + other.values, self.error + other.error)

    def __sub__(self, other):
        return self._result(self.values - other.values, self.error + other.error)

    def __mul__(self, other):
        error = self.error * (abs(other.values) + other.error) + other.error * abs(self.values)
        return self._result(self.values * other.values, error)

    def __truediv__(self, other):
        quotient = self.values / other.values
        error = (self.error + abs(quotient) * other.error) / (other.values - other.error)
        return self._result(quotient, error).rounded(self.eps)

    def sqrt(self):
        root = np.sqrt(self.values)
        return self._result(root, root - np.sqrt(np.maximum(self.values - self.error, 0)))

    def shrunk(self, amount):
        """Moved towards zero by `amount`, but not past it."""
        values = np.sign(self.values) * np.maximum(abs(self.values) - amount.values, 0)
        return self._result(values, self.error + amount.error)

    def row_means(self):
        means = self.values.mean(axis=1, keepdims=True), self.error.mean(axis=1, keepdims=True)
        return Bounded(*means, self.eps).rounded(self.values.shape[1] * self.eps / 2)


def updated(rule, w, g, state, lr, step):
    """The new weights and {array: new state}. State is float32 whatever the table's type."""
    name, options = RULES[rule]

    def constant(value):
        return Bounded(value, abs(value) * w.eps, w.eps)

    if "weight_decay" in options:
        g = g + constant(options["weight_decay"]) * w
    if not state:
        return w - constant(lr) * g, {}
    if rule == "momentum":
        b = (constant(options["momentum"]) * state["momentum"] + g).rounded(FLOAT32_EPS)
        return w - constant(lr) * b, {"momentum": b}
    if name == "Ftrl":
        old, rate = state["accumulator"], constant(lr)
        n = (old + g * g).rounded(FLOAT32_EPS)
        z = (state["linear"] + (g - (n.sqrt() - old.sqrt()) / rate * w)).rounded(FLOAT32_EPS)
        quadratic = (n.sqrt() + constant(options["beta"])) / rate + constant(2 * options["l2"])
        w = constant(-1.0) * z.shrunk(constant(options["l1"])) / quadratic
        return w, {"accumulator": n, "linear": z}
    eps = constant(options["eps"])
    squares = (g * g).row_means() if name.startswith("Rowwise") else g * g
    if name.endswith("Adam"):
        beta1, beta2 = options["betas"]
        m, v = state.values()
        m = (m + constant(1 - beta1) * (g - m)).rounded(FLOAT32_EPS)
        v = (v + constant(1 - beta2) * (squares - v)).rounded(FLOAT32_EPS)
        w = w * constant(1 - lr * options["decoupled_decay"])
        rate = constant(lr * np.sqrt(1 - beta2**step) / (1 - beta1**step))
        return w - rate * m / (v.sqrt() + eps), dict(zip(state, (m, v), strict=True))
    (array,) = state
    s = (state[array] + squares).rounded(FLOAT32_EPS)
    return w - constant(lr) * g / (s.sqrt() + eps), {array: s}
