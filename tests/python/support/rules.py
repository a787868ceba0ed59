"""The optimizers' formulas in float64, with a bound on what a narrower type may make of them."""

import numpy as np

# Each has a large eps and unusual rates, so that a hyperparameter in the wrong place shows.
RULES = {
    "sgd": ("SGD", {}),
    "decay": ("SGD", {"weight_decay": 0.3}),
    "momentum": ("SGD", {"momentum": 0.7, "weight_decay": 0.2}),
    "adagrad": ("Adagrad", {"eps": 0.1}),
    "rowwise": ("RowwiseAdagrad", {"eps": 0.1}),
    "adam": ("Adam", {"betas": (0.6, 0.9), "eps": 0.1, "decoupled_decay": 0.2}),
}
STATE_KINDS = {
    "sgd": [],
    "decay": [],
    "momentum": ["momentum"],
    "adagrad": ["sum"],
    "rowwise": ["row_sum"],
    "adam": ["exp_avg", "exp_avg_sq"],
}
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

    def row_means(self):
        means = self.values.mean(axis=1, keepdims=True), self.error.mean(axis=1, keepdims=True)
        return Bounded(*means, self.eps).rounded(self.values.shape[1] * self.eps / 2)


def updated(rule, w, g, state, lr, step):
    """The new weights and {kind: new state}. State is float32 whatever the table's type."""
    options = RULES[rule][1]

    def constant(value):
        return Bounded(value, abs(value) * w.eps, w.eps)

    if "weight_decay" in options:
        g = g + constant(options["weight_decay"]) * w
    if not state:
        return w - constant(lr) * g, {}
    if rule == "momentum":
        b = (constant(options["momentum"]) * state["momentum"] + g).rounded(FLOAT32_EPS)
        return w - constant(lr) * b, {"momentum": b}
    eps = constant(options["eps"])
    if rule == "adam":
        beta1, beta2 = options["betas"]
        m, v = state["exp_avg"], state["exp_avg_sq"]
        m = (m + constant(1 - beta1) * (g - m)).rounded(FLOAT32_EPS)
        v = (v + constant(1 - beta2) * (g * g - v)).rounded(FLOAT32_EPS)
        w = w * constant(1 - lr * options["decoupled_decay"])
        rate = constant(lr * np.sqrt(1 - beta2**step) / (1 - beta1**step))
        return w - rate * m / (v.sqrt() + eps), {"exp_avg": m, "exp_avg_sq": v}
    (kind,) = state
    s = (state[kind] + (g * g if rule == "adagrad" else (g * g).row_means())).rounded(FLOAT32_EPS)
    return w - constant(lr) * g / (s.sqrt() + eps), {kind: s}
