"""What a run's samples cost, at the price of its hosts."""

import dataclasses

from trainmark.core.result import Metric, Result


def priced(result: Result, price_per_hour: float | None) -> Result:
    """Bytes and operations are no samples, so a benchmark of those gets no cost."""
    rate = result.metrics["throughput"]
    counted = rate.unit.removesuffix("/s")
    if price_per_hour is None or counted == rate.unit or not counted.islower():
        return result
    # Under another launcher each task counts as a host, and several may share a machine.
    machines = result.spec.get("hosts_count", 1) / result.spec.get("local_size", 1)
    per_second = price_per_hour * machines / 3600
    value, low, high = (
        1e6 * per_second / each if each and result.status == "ok" else None
        for each in (rate.value, rate.high, rate.low)
    )
    interval = rate.interval if low else None
    cost = Metric(value, f"per million {counted}", "lower", low, high, interval)
    return dataclasses.replace(result, metrics=result.metrics | {"cost_per_million_samples": cost})
