"""The net of one phase: which layers it has, and in what order they feed its loss."""

from difflib import get_close_matches

from singa_py.jobconf.block import Block

INPUTS = ("kRecordInput", "kCSVInput", "kCharRNN")


class Phase:
    def __init__(self, net: Block, name: str) -> None:
        self.name = name
        self.layers: dict[str, Block] = {}
        layers = net["layer"]
        excluding = [layer for layer in layers if layer["exclude"]]
        if excluding and any(layer["include"] for layer in layers):
            raise excluding[0].error("exclude", "this file also has include. Use one of the two.")
        for layer in layers:
            if name in (layer["include"] or [name]) and name not in layer["exclude"]:
                if layer["name"] in self.layers:
                    problem = f"{name} has two layers of this name. Rename one, or give it a phase."
                    raise layer.error("name", problem)
                self.layers[layer["name"]] = layer

    def of_type(self, *kinds: str) -> list[Block]:
        return [layer for layer in self.layers.values() if layer["type"] in kinds]

    def sources(self, layer: Block, count: int) -> list[Block]:
        names = layer["srclayers"]
        if len(names) != count:
            problem = f"{layer['type']} takes {count} source(s), not {len(names)}."
            raise layer.error("srclayers", problem)
        for name in names:
            if name not in self.layers:
                near = get_close_matches(name, self.layers, n=1, cutoff=0)[0]
                problem = f'{self.name} has no layer "{name}". The nearest is "{near}".'
                raise layer.error("srclayers", problem)
        return [self.layers[name] for name in names]

    def path_to(self, last: Block) -> list[Block]:
        """The layers from the input to `last`. Only a loss has two sources, so this is a chain."""
        path = {last["name"]: last}
        while last["type"] not in INPUTS:
            reader = last
            [last] = self.sources(reader, 1)
            if last["name"] in path:
                problem = f'"{last["name"]}" depends on this layer in turn. Break the cycle.'
                raise reader.error("srclayers", problem)
            path[last["name"]] = last
        self.sources(last, 0)
        return list(reversed(path.values()))
