"""One report for a call that runs in several parts."""

from collections.abc import Sequence

from nvprims.reporting.report import Pass, Report


def joined(reports: Sequence[Report]) -> Report:
    """The parts' forward halves in their order, and their backward halves in the reverse."""
    for report in reports:
        report.refresh()
    if len(reports) == 1:
        return reports[0]
    return Report(
        _joined([report.forward for report in reports]),
        _joined([report.backward for report in reversed(reports)]),
        [saved for report in reports for saved in report.saved],
        sum(report.saved_bytes for report in reports),
    )


def _joined(halves: list[Pass]) -> Pass:
    whole = Pass()
    for half in halves:
        first = len(whole.kernels)
        whole.graphs += half.graphs
        whole._programs += half._programs  # or a refresh would find no program behind the kernels
        whole.kernels += half.kernels
        whole.fallbacks += half.fallbacks
        whole.cuda_graphs += half.cuda_graphs
        whole.edges += [(first + writer, first + reader) for writer, reader in half.edges]
    return whole
