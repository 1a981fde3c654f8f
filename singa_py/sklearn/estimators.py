"""`Classifier` and `Regressor`: scikit-learn's conventions around a trained run."""

import numbers
import os
from collections.abc import Mapping
from typing import Any, Self

import joblib
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from singa_py.job.tools.starter import Task
from singa_py.launch.cores import granted_cores
from singa_py.sklearn.rows import TrainingRows, checked_weights, is_frame, table_of
from singa_py.sklearn.stored_run import fit_run
from singa_py.use import Predictions


class _TableEstimator(BaseEstimator):
    def __init__(
        self,
        *,
        random_state: int | np.random.RandomState | None = 0,
        n_jobs: int | None = None,
        overrides: Mapping[str, Any] | None = None,
    ) -> None:
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.overrides = overrides

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_run")

    def _checked_inputs(self, X: Any, reset: bool) -> Any:
        """A data frame stays one, as its columns have types of their own."""
        if is_frame(X) and all(X.shape):
            return validate_data(self, X, reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, dtype=None, ensure_all_finite="allow-nan")

    def _rows(self, X: Any, y: Any, sample_weight: Any, dtype: type | None) -> TrainingRows:
        self.__dict__.pop("_run", None)  # a fit that fails must not leave the last one's model
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        X = self._checked_inputs(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=dtype, input_name="y"), warn=True)
        check_consistent_length(X, y)
        names = getattr(self, "feature_names_in_", [f"x{at}" for at in range(X.shape[1])])
        weights = checked_weights(sample_weight, len(y))
        return TrainingRows(table_of(X, list(names)), y, weights, np.arange(len(y)) + 1)

    def _fit(self, rows: TrainingRows, task: Task) -> Self:
        if not isinstance(self.overrides, Mapping | None):
            raise TypeError('overrides must be a dict of job keys, as in {"train.epochs": 10}.')
        seed = self.random_state
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31)
        overrides = {"seed": int(seed), **(self.overrides or {})}
        rows = rows.merged()
        try:
            self._run, remarks = fit_run(rows, task, overrides, self._threads())
        except ValueError as error:
            raise ValueError(rows.renumbered(str(error))) from error.__cause__
        self.remarks_, self.digest_ = list(map(rows.renumbered, remarks)), self._run.digest
        return self

    def _predict(self, X: Any) -> Predictions:
        check_is_fitted(self)
        table = table_of(self._checked_inputs(X, reset=False), self._run.names)
        return self._run.predict(table, self._threads())

    def _threads(self) -> int:
        if self.n_jobs is not None:
            return int(joblib.effective_n_jobs(self.n_jobs) if self.n_jobs <= 0 else self.n_jobs)
        # joblib sets this in its workers, so that together they do not crowd the cores.
        share = os.environ.get("OMP_NUM_THREADS", "")
        return granted_cores(int(share) if share.isdecimal() else None)


class Classifier(ClassifierMixin, _TableEstimator):
    """Predicts a class from a table of numbers, categories, dates and text, with gaps.

    `random_state` is the job's seed: the same seed and data give the same model on any machine.
    `n_jobs` is the number of threads, by default one for each core, and changes no result.
    `overrides` changes keys of the job by their dotted paths, as in {"train.epochs": 10}.

    After `fit`, `remarks_` has what `singa-py train` would say about the data, and `digest_` is
    the hash of the weights.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._rows(X, y, sample_weight, dtype=None)
        check_classification_targets(rows.y)
        self.classes_, numbers = np.unique(rows.y, return_inverse=True)
        # A class whose rows all have weight 0 is not learned, and gets the probability 0.
        self._learned = np.unique(numbers[rows.weights > 0])
        if len(self._learned) < 2:
            raise ValueError("y has only one class with any weight. Give rows of at least two.")
        return self._fit(rows._replace(y=numbers), "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's probability, in the order of `classes_`."""
        learned = self._predict(X).probabilities
        chances = np.zeros((len(np.asarray(learned)), len(self.classes_)))
        chances[:, self._learned] = learned
        # As float32 they added up to 1 only roughly, which scikit-learn's metrics warn about.
        return np.asarray(chances / chances.cumsum(axis=1)[:, -1:])

    def predict(self, X: Any) -> np.ndarray:
        numbers = self.predict_proba(X).argmax(axis=1)
        return np.asarray(self.classes_[numbers])


class Regressor(RegressorMixin, _TableEstimator):
    """Predicts a quantity from a table. Its parameters and attributes are those of `Classifier`."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        rows = self._rows(X, y, sample_weight, dtype=np.float64)
        if np.count_nonzero(rows.weights) < 2:
            raise ValueError("X has only 1 sample with any weight. Give at least two.")
        return self._fit(rows, "regression")

    def predict(self, X: Any) -> np.ndarray:
        return self._predict(X).values
