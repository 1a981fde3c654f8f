"""The run that `singa_py.load` returns. Reports are made from a `Run`, so that cannot make one."""

from singa_py.use import Run


class ReportedRun(Run):
    """A trained model with its preprocessing. As the value of a cell, it shows its report."""

    def _repr_html_(self) -> str:
        from singa_py.report.page import framed_report

        return framed_report(self._trained.folder)
