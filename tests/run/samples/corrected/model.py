import sample_settings

from singa_py import graph, nn


def model(batch, scope):
    output = nn.Linear(1, name="out")(scope, scope.input("x"))
    error = (output - scope.input("y")) * sample_settings.FACTOR
    return {"loss": error * error, "worker_seconds": graph.sum(error), "output": output}
