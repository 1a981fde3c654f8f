"""Translates the nets of all phases into the one model and the data splits of a job."""

from typing import NamedTuple

from singa_py.jobconf import inputs, objective, params
from singa_py.jobconf.block import Block, Keys, Placed
from singa_py.jobconf.layers import tensor_names
from singa_py.jobconf.phases import INPUTS, Phase
from singa_py.jobconf.stack import LayerStack, TranslatedLayer, merged

SPLITS = {"validate": "validation", "test": "test"}
_PHASES = {"validate": "kVal", "test": "kTest"}
_PREDICT = "left out. `singa-py predict` writes what a finished run computes."
_LEFT_OUT = dict.fromkeys(("kCSVOutput", "kRecordOutput", "kArgSort"), _PREDICT) | {
    "kAccuracy": "left out. A softmax loss reports the accuracy itself."
}


class TranslatedNet(NamedTuple):
    data: Keys
    place_of_data: str
    model: Keys
    train: Keys


def translate(job: Block, workers: int) -> TranslatedNet:
    net, batch = job["neuralnet"], job["train_one_batch"]
    if (copies := net.at_least("unroll_len", 1)) > 1:
        if batch["alg"] != "kBPTT":
            raise net.error("unroll_len", f"alg is {batch['alg']}. An unrolled net needs kBPTT.")
        net.notice("unroll_len", f"loss and accuracy are sums over {copies} places, as in SINGA.")
    phase = Phase(net, "kTrain")
    if not (goal := _objective(phase, batch, copies)):
        wanted = "kRBMHid" if batch["alg"] == "kCD" else "kSoftmaxLoss or kEuclideanLoss"
        raise batch.error("alg", f"{batch['alg']} needs a {wanted} layer in kTrain. Add one.")
    train = LayerStack(phase, goal)
    data = {"train": train.input.path}
    evaluated = []
    for event, split in SPLITS.items():
        if job.at_least(f"{event}_steps", 0):
            job.notice(f"{event}_steps", "each evaluation takes the whole set.")
            evaluated.append(stack := _evaluation(Phase(net, _PHASES[event]), job, train, copies))
            data[split] = stack.input.path
    stacks = [train, *evaluated]
    for stack in stacks:
        _check_unrolling(stack, copies)
    _account_for_layers(net, stacks)

    layers = _merged_layers(train, evaluated)
    model = {
        "layers": _with_tensors(layers, train),
        "loss": Placed(_merged_loss(train, evaluated), goal.layers[0].place()),
    }
    batches = inputs.batches(train.input, workers)
    if any(layer.keys["type"] == "batch_norm" for layer in layers):
        # SINGA takes batch statistics over a worker's share, so make that share one grain.
        batches["grain"] = -(-batches["batch"].value // workers)
    return TranslatedNet(data | train.input.data_keys, train.input.layer.place(), model, batches)


def _objective(phase: Phase, batch: Block, copies: int) -> objective.Objective | None:
    is_cd = batch["alg"] == "kCD"
    found = phase.of_type("kRBMHid") if is_cd else phase.of_type(*objective.LOSSES)
    if len(found) > 1:
        kind = "RBM" if is_cd else "loss"
        cure = "Train one a job, and chain them with checkpoint_path." if is_cd else "Keep one."
        raise found[1].error("type", f"a second {kind} in {phase.name}. {cure}")
    if not found:
        return None
    if is_cd:
        return objective.of_rbm(phase, found[0], batch)
    return objective.of_loss(phase, found[0], copies)


def _evaluation(phase: Phase, job: Block, train: LayerStack, copies: int) -> LayerStack:
    goal = _objective(phase, job["train_one_batch"], copies)
    if not goal and train.objective.labels and (accuracies := phase.of_type("kAccuracy")):
        goal = objective.of_accuracy(phase, accuracies[0], train.objective)
    if not goal or not phase.of_type(*INPUTS):
        steps = "test_steps" if phase.name == "kTest" else "validate_steps"
        lacking = "an input layer" if goal else "a loss or kAccuracy layer"
        raise job.error(steps, f"{phase.name} lacks {lacking}. Add one, or remove {steps}.")
    stack = LayerStack(phase, goal)
    ours, theirs = stack.input.data_keys, train.input.data_keys
    for key in sorted((ours.keys() | theirs.keys()) - {"flip"}):
        if ours.get(key) != theirs.get(key):
            problem = f"its {key} differs from that of kTrain. Prepare all phases' data alike."
            raise stack.input.layer.error("", problem)
    if stack.input.layer != train.input.layer:
        for name in ("batchsize", "random_skip"):
            stack.input.conf.ignore(name, "an evaluation takes each example once")
    return stack


def _check_unrolling(stack: LayerStack, copies: int) -> None:
    """Check that the unrolled net is equivalent to one pass over whole sequences."""
    first = stack.input.layer
    if stack.input.is_text and stack.input.data_keys["context"].value != copies:
        problem = f"must be the net's unroll_len, which is {copies}. Make them equal."
        raise stack.input.conf.error("unroll_len", problem)
    if copies > 1 and not stack.input.is_text:
        raise first.error("type", "an unrolled net reads text. Use kCharRNN.")

    def length(layer: Block) -> int:
        return layer.at_least("unroll_len", 1) if "unroll_len" in layer else copies

    for layer in stack.used:
        if length(layer) != copies and (layer != first or length(layer) != 1):
            raise layer.error("unroll_len", f"must be the net's, which is {copies}. Remove it.")
        if any(layer["shift"]):
            raise layer.error("shift", "a layer reads its source at the same time step. Remove it.")
        for name, connection in zip(layer["srclayers"], layer["unroll_conn_type"], strict=False):
            is_spread = length(stack.phase.layers[name]) < length(layer)
            wanted = "kUnrollOneToAll" if is_spread else "kUnrollOneToOne"
            if connection != wanted and copies > 1:
                problem = f'{connection} is not supported for the source "{name}". Use {wanted}.'
                raise layer.error("unroll_conn_type", problem)
        if copies == 1:
            layer.ignore("unroll_conn_type", "the net is not unrolled")
        if len(layer["unroll_conn_type"]) > len(layer["srclayers"]):
            raise layer.error("unroll_conn_type", "give at most one for each of srclayers.")


def _merged_layers(train: LayerStack, evaluated: list[LayerStack]) -> list[TranslatedLayer]:
    first, *others = [merged(train, stack) for stack in evaluated or [train]]
    if any([layer.keys for layer in other] != [layer.keys for layer in first] for other in others):
        problem = "kVal and kTest reach it through different layers. Give both one net."
        raise evaluated[-1].objective.layers[0].error("", problem)
    return first


def _merged_loss(train: LayerStack, evaluated: list[LayerStack]) -> Keys:
    """The loss of all phases. A job has one top_k, so the last phase's is taken."""
    loss = (evaluated or [train])[-1].loss
    for stack in (train, *evaluated):
        if stack.loss | {"top_k": None} != train.loss | {"top_k": None}:
            problem = "it differs from the loss of kTrain. Give all phases one loss."
            raise stack.objective.layers[0].error("", problem)
        if stack.loss.get("top_k") != loss.get("top_k"):
            text = f"accuracy is that of the top {loss['top_k'].value} in every phase."
            last = stack.objective.layers[0]
            conf = last["argsort_conf" if last["type"] == "kAccuracy" else "softmaxloss_conf"]
            conf.notice("topk", text)
    return loss


def _with_tensors(layers: list[TranslatedLayer], train: LayerStack) -> list[Placed]:
    is_rbm = train.loss["type"] == "contrastive_divergence"
    with_params = [layer for layer, keys in layers if tensor_names(keys)]
    if is_rbm:
        with_params += train.objective.layers
    for layer in train.used:
        if layer not in with_params:
            layer.ignore("param", "this type of layer has none")
    shared = params.Params(train.phase.layers.values(), with_params)
    result = []
    for layer, keys in layers:
        if names := tensor_names(keys):
            blocks = params.of_layer(layer, len(names))
            keys = keys | {"tensors": dict(zip(names, map(shared.keys, blocks), strict=True))}
        result.append(Placed(keys, layer.place()))
    if is_rbm:
        visible, hidden = train.objective.layers
        result.append(Placed(objective.rbm_layer(visible, hidden, shared), visible.place()))
    return result


def _account_for_layers(net: Block, stacks: list[LayerStack]) -> None:
    """Give a notice for each layer that the translation leaves out."""
    used = {layer for stack in stacks for layer in stack.used}
    present = {layer for stack in stacks for layer in stack.phase.layers.values()}
    _check_partition(net)
    for layer in net["layer"]:
        if layer in used:
            _check_partition(layer)
            layer.ignore("share_src_blobs", "memory is planned for the whole net")
        elif layer in present:
            layer.leave_out(_LEFT_OUT.get(layer["type"], "left out, as no loss depends on it."))
        else:
            layer.leave_out("left out, as its phase has no steps.")


def _check_partition(block: Block) -> None:
    if block["partition_dim"] not in (-1, 0, 1):
        raise block.error("partition_dim", "must be 0 for the batch, 1 for features, or -1.")
    if block["partition_dim"]:
        text = "training the same model data-parallel: every worker has the whole layer."
        block.notice("partition_dim", text)
