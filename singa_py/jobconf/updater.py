"""Translates the updater block and its learning rate."""

from singa_py.jobconf.block import Block, Keys

_UNCLIPPED = ("kAdaDelta", "kAdam", "kAdamMax")


def translate(updater: Block, groups: int, workers: int) -> Keys:
    """`workers` counts the workers of one group."""
    keys = _rule(updater) | _rate(updater["learning_rate"], groups)
    if updater["weight_decay"]:
        keys["weight_decay"] = updater.placed("weight_decay")
    low, high = updater["clip_low"], updater["clip_high"]
    if high > low and updater["type"] not in _UNCLIPPED:
        # SINGA clamps the sum of its workers' gradients, and a job clamps their mean.
        bounds = [low / workers, high / workers]
        keys["clip_value"] = updater.placed("clip_high", bounds)
    elif low or high:
        reason = f"SINGA's {updater['type']} does not clip" if high > low else "the range is empty"
        for name in ("clip_low", "clip_high"):
            updater.ignore(name, reason)
    return keys


def _rule(updater: Block) -> Keys:
    kind = updater["type"]
    if kind in ("kSGD", "kNesterov"):
        momentum = updater.placed("momentum")
        return {"type": kind[1:].lower(), "momentum": momentum, "rate_in_momentum": True}
    eps = {"eps": updater.placed("delta")}
    in_root = eps | {"eps_in_root": True}
    match kind:
        case "kAdaGrad":
            return {"type": "adagrad", **in_root}
        case "kRMSProp":
            return {"type": "rmsprop", "alpha": updater["rmsprop_conf"].placed("rho"), **in_root}
        case "kAdaDelta":
            return {"type": "adadelta", "rho": updater["adadelta_conf"].placed("rho"), **eps}
        case "kAdam":
            return {"type": "adam", **_moments(updater["adam_conf"]), **in_root}
    return {"type": "adamax", **_moments(updater["adammax_conf"]), **eps, "eps_after_max": True}


def _moments(conf: Block) -> Keys:
    return {"betas": [conf.placed("beta1"), conf.placed("beta2")], "bias_correction": False}


def _rate(rate: Block, groups: int) -> Keys:
    """SINGA's schedule counts one group's steps and a job's counts all, so steps are scaled."""
    if rate["type"] == "kFixedStep":
        conf = rate.require("fixedstep_conf")
        if not 0 < len(conf["step"]) == len(conf["step_lr"]):
            raise conf.error("step_lr", "give one step_lr for each step, and at least one.")
        steps = conf.placed("step", [step * groups for step in conf["step"]])
        schedule = {"type": "piecewise", "steps": steps, "rates": conf.placed("step_lr")}
        first = conf.placed("step_lr", conf["step_lr"][0])
        return {"lr": first, "schedule": rate.placed("fixedstep_conf", schedule)}
    keys = {"lr": rate.placed("base_lr")}
    if rate["type"] == "kFixed":
        return keys
    return keys | {"schedule": rate.placed("type", _decay(rate, groups))}


def _decay(rate: Block, groups: int) -> Keys:
    kind = rate["type"]
    conf = rate.require(f"{kind[1:].lower()}_conf")
    if kind == "kInverse":
        gamma = conf.placed("gamma", conf["gamma"] / groups)
        return {"type": "inverse", "gamma": gamma, "power": conf.placed("pow")}
    if kind == "kInverseT":
        if not conf["final_lr"] > 0:
            raise conf.error("final_lr", "must be above 0. It is the step of half the rate.")
        return {"type": "inverse", "gamma": conf.placed("final_lr", 1 / conf["final_lr"] / groups)}
    span = conf.placed("change_freq", conf["change_freq"] * groups)
    if kind == "kStep":
        return {"type": "step", "step_size": span, "gamma": conf.placed("gamma")}
    if kind == "kLinear":
        return {"type": "linear", "span": span, "min_lr": conf.placed("final_lr")}
    return {"type": "exponential", "gamma": 0.5, "span": span}
