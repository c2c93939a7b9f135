"""Builds the PromQL expressions of the dashboards."""


class QueryBuilder:
    """Builds queries over the series that match a label selector, such as `topic="orders"`.

    In each method, `by` is a comma-separated list of the labels to group by.
    """

    def __init__(self, selector: str) -> None:
        self.selector = selector

    def aggregate(self, metric: str, by: str = "", operator: str = "sum") -> str:
        """Aggregates the gauge `metric` with a PromQL aggregation `operator`."""
        return _aggregate(operator, f"{metric}{{{self.selector}}}", by)

    def sum_rate(self, metric: str, by: str = "") -> str:
        """Sums the per-second rate of the counter `metric`."""
        return _aggregate("sum", f"rate({metric}{{{self.selector}}}[$__rate_interval])", by)

    def estimate_quantile(self, quantile: float, histogram: str, by: str) -> str:
        """Estimates the `quantile` (0 to 1) of `histogram` from its buckets."""
        bucket_rates = self.sum_rate(f"{histogram}_bucket", f"{by}, le")
        return f"histogram_quantile({quantile}, {bucket_rates})"


def select_top_10(expression: str) -> str:
    """Limits `expression` to its 10 series with the highest values."""
    return f"topk(10, {expression})"


def _aggregate(operator: str, expression: str, by: str) -> str:
    return f"{operator} by ({by}) ({expression})" if by else f"{operator}({expression})"
