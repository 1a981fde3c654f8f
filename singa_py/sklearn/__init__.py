"""scikit-learn estimators that train the job which `singa-py init` writes for a table."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ModuleNotFoundError(
        "singa_py.sklearn needs scikit-learn. Install singa-py with the extra `sklearn`, or run: "
        "pip install scikit-learn",
        name="sklearn",
    )

from singa_py.sklearn.estimators import Classifier, Regressor

__all__ = ["Classifier", "Regressor"]
