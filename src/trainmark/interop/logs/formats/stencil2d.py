"""SHOC's Stencil2D: a table with a median for each precision."""

from trainmark.interop.logs.run import COUNT, GAP, NUMBER, Match, Run, on


class Stencil2D(Run):
    marks = ("Running single precision test", "Performing stencil operation", "P_Sten2D")
    benchmark = "stencil2d"
    unit = "GFLOP"

    def __init__(self) -> None:
        super().__init__()
        self._medians: dict[str, float] = {}

    @on("Performing stencil operation", begins_run=True)
    def heading(self, _: Match) -> None:
        self.recognised = True

    @on(r" validation error(?<!\b0 validation error)(?<=\d validation error)")
    def errors(self, _: Match) -> None:
        self.fail("invalid", "Stencil2D reports validation errors.")

    # Under MPI the row of medians is one of five; alone, it is the only one.
    @on(
        rf"P_Sten2D(?<=([SD])P_Sten2D)(?:\(median\))?(?:\(\*\))?{GAP}"
        rf"({COUNT}):({COUNT}x{COUNT})\S*{GAP}GFLOPS{GAP}({NUMBER})"
    )
    def median(self, match: Match) -> None:
        precision = "fp64" if match[1] == "D" else "fp32"
        self._medians[precision] = self.only_total(self._medians.get(precision), float(match[4]))
        self.spec |= {"sweeps": int(match[2]), "grid": match[3]}

    def conclude(self) -> None:
        for precision, median in self._medians.items():
            self.metric(f"throughput_{precision}", median, "GFLOP/s", "higher")
        self.spec["precision"] = max(self._medians, default=None)
        self.conclude_with(self._medians.get(self.spec["precision"]), "Sten2D")
