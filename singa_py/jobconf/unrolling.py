"""Checks that an unrolled SINGA net is equivalent to one pass over whole sequences."""

from singa_py.jobconf.block import Block
from singa_py.jobconf.stack import LayerStack


def copies_of(net: Block, algorithm: str) -> int:
    copies = net.at_least("unroll_len", 1)
    if copies > 1 and algorithm != "kBPTT":
        raise net.error("unroll_len", f"alg is {algorithm}. An unrolled net needs kBPTT.")
    if copies > 1:
        net.notice("unroll_len", f"loss and accuracy are sums over {copies} places, as in SINGA.")
    return copies


def check(net: Block, stack: LayerStack) -> None:
    copies, first = net.at_least("unroll_len", 1), stack.input.layer
    if stack.input.is_text and stack.input.data_keys["context"].value != copies:
        problem = f"must be the net's unroll_len, which is {copies}. Make them equal."
        raise first["char_rnn_conf"].error("unroll_len", problem)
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
