"""Builds each call's table, and selects from it."""

from singa_py.tensor import SelectTensor, Table, Transformer
from tests.core_cases.tensor_cases import check_calls, describe, nested, scalar


def as_key(key):
    return scalar(key["scalar"]) if isinstance(key, dict) else key


def as_operand(operand):
    if isinstance(operand, dict):
        (operand,) = operand.values()
    return nested(operand) if isinstance(operand, list) else operand


def chain(steps):
    transformer = Transformer()
    for name, *operands in steps:
        transformer = getattr(transformer, name)(*map(as_operand, operands))
    return transformer


def select(call, table, key=None, key_tensor=None, is_tensor_key=True, transformer=None):
    assert call == "select_tensor"
    entries = Table()
    for name, data in table:
        entries[as_key(name)] = nested(data)
    before = [entry.tolist() for entry in entries.values()]
    key = as_key(key) if key_tensor is None else nested(key_tensor)
    result = SelectTensor(key, is_tensor_key, chain(transformer or [])).forward(entries)
    is_unchanged = before == [entry.tolist() for entry in entries.values()]
    return describe(result) | {"table_unchanged": is_unchanged}


def check(case):
    check_calls(case, select)
