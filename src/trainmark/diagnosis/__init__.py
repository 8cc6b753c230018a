"""Where a run's time went, what to change, and whether to trust it."""

import dataclasses

from trainmark.core.events import ControlRun, OperatorProfile, PeakUsed
from trainmark.core.result import Diagnosis, Doubt, Result
from trainmark.diagnosis.advice import advice_for
from trainmark.diagnosis.doubts import doubts_about
from trainmark.diagnosis.time_breakdown import loader_cores, time_shares
from trainmark.results.process import Process


def diagnose(result: Result, processes: list[Process]) -> Diagnosis:
    measured, first = [process for process in processes if process.reading], processes[0]
    peak, profile = first.last(PeakUsed), first.last(OperatorProfile)
    doubts = dict.fromkeys((each.kind, each.text) for each in doubts_about(result, measured))
    evidence = Diagnosis(
        time=time_shares(result, measured),
        loader_cores=loader_cores(measured),
        peak=peak.peak if peak else None,
        advice=None,
        doubts=[Doubt(kind=kind, text=text) for kind, text in doubts],
        controls=[each.control for each in first.all(ControlRun)],
        operators=profile.operators if profile else [],
    )
    advice = advice_for(dataclasses.replace(result, diagnosis=evidence))
    return evidence.merged(Diagnosis(advice=advice))
