"""Generates the Grafana dashboards as JSON files. Usage: dashboards.py OUTPUT_DIRECTORY"""

import sys
from pathlib import Path

from panels import DashboardBuilder, build_line_chart, build_stat_panel, build_table
from promql import QueryBuilder, select_top_10

CLUSTER_SELECTOR = 'nsq_cluster="$cluster"'
CHANNEL_LEGEND = "{{topic}} / {{channel}}"
AGE_METRIC = "nsq_channel_oldest_message_age_seconds"
# Hubs include their sidecars' counts in these, since a sidecar may exit before it is scraped.
PUBLISHED_METRIC = "nsq_cluster_topic_messages_total"
FINISHED_METRIC = "nsq_cluster_channel_finished_total"
RATE_UNIT = "suffix:/s"
AGE_DESCRIPTION = "The age of the oldest message that is queued or in flight."


def build_cluster_dashboard() -> DashboardBuilder:
    """Builds the dashboard of cluster-wide throughput, channel lag, errors and replication."""
    cluster = QueryBuilder(CLUSTER_SELECTOR)
    hubs = QueryBuilder(f'{CLUSTER_SELECTOR}, component="hub"')
    channel_labels = "topic, channel"
    dashboard = DashboardBuilder("cluster", "Cluster")
    dashboard.add_row(
        "Current status",
        build_stat_panel("Published", RATE_UNIT, cluster.sum_rate(PUBLISHED_METRIC)),
        build_stat_panel("Finished", RATE_UNIT, cluster.sum_rate(FINISHED_METRIC)),
        build_stat_panel("Queued", "short", cluster.aggregate("nsq_channel_depth")),
        build_stat_panel(
            "Oldest message",
            "s",
            cluster.aggregate(AGE_METRIC, operator="max"),
            warning_threshold=600,
        ),
        build_stat_panel("Hubs", "short", hubs.aggregate("up") + " or vector(0)"),
        build_stat_panel(
            "Rejected",
            RATE_UNIT,
            cluster.sum_rate("nsq_publishes_refused_total"),
            warning_threshold=0.001,
        ),
        height=4,
    )
    dashboard.add_row(
        "Channel lag",
        build_table(
            "Channels",
            {
                "Oldest message": ("s", cluster.aggregate(AGE_METRIC, channel_labels, "max")),
                "Queued": ("short", cluster.aggregate("nsq_channel_depth", channel_labels)),
                "In flight": ("short", cluster.aggregate("nsq_channel_in_flight", channel_labels)),
                "Consumers": (
                    "short",
                    cluster.aggregate("nsq_channel_consumers", channel_labels, "max"),
                ),
                "Paused": (
                    "bool_yes_no",
                    cluster.aggregate("nsq_channel_paused", channel_labels, "max"),
                ),
            },
        ),
    )
    dashboard.add_row(
        "History (top 10)",
        build_line_chart(
            "Age by channel",
            "s",
            {CHANNEL_LEGEND: select_top_10(cluster.aggregate(AGE_METRIC, channel_labels, "max"))},
            AGE_DESCRIPTION,
        ),
        build_line_chart(
            "Queued by channel",
            "short",
            {CHANNEL_LEGEND: select_top_10(cluster.aggregate("nsq_channel_depth", channel_labels))},
        ),
        build_line_chart(
            "Published by topic",
            RATE_UNIT,
            {"{{topic}}": select_top_10(cluster.sum_rate(PUBLISHED_METRIC, "topic"))},
        ),
    )
    dashboard.add_row(
        "Errors",
        build_line_chart(
            "Failed deliveries",
            RATE_UNIT,
            {
                name: cluster.sum_rate(f"nsq_channel_{name.replace(' ', '_')}_total")
                for name in ("requeued", "timed out", "dead lettered", "lost")
            },
        ),
        build_line_chart(
            "Rejected publishes",
            RATE_UNIT,
            {"{{reason}}": cluster.sum_rate("nsq_publishes_refused_total", "reason")},
        ),
    )
    # Every discovery pod exports its own view of each shard.
    has_quorum = cluster.aggregate("nsq_discovery_shard_has_quorum", "shard", "max")
    in_sync_count = cluster.aggregate("nsq_discovery_shard_in_sync_replicas", "shard", "max")
    lag_bytes = cluster.aggregate("nsq_replica_lag_bytes", "shard, follower", "max")
    dashboard.add_row(
        "Replication",
        build_line_chart(
            "Unavailable shards",
            "short",
            {"shards": f"sum(1 - {has_quorum})"},
            "Shards that commit no writes, because they have no leader or no quorum.",
        ),
        build_line_chart("In-sync replicas", "short", {"shard {{shard}}": in_sync_count}),
        build_line_chart(
            "Replication lag",
            "bytes",
            {"shard {{shard}} on hub {{follower}}": lag_bytes},
            "The bytes that each connected follower has yet to fsync.",
        ),
        build_line_chart(
            "Leaders",
            "short",
            {"{{pod}} shard {{shard}}": cluster.aggregate("nsq_shard_leader", "pod, shard")},
            "1 while the hub leads the shard.",
        ),
    )
    return dashboard


def build_topic_dashboard() -> DashboardBuilder:
    """Builds the dashboard of one topic, with a series per channel."""
    topic = QueryBuilder(f'{CLUSTER_SELECTOR}, topic="$topic"')

    def build_channel_gauges(metric: str, operator: str = "sum") -> dict[str, str]:
        return {"{{channel}}": topic.aggregate(metric, "channel", operator)}

    def build_channel_rates(*names: str) -> dict[str, str]:
        return {
            f"{{{{channel}}}} {name}": topic.sum_rate(
                f"nsq_channel_{name.replace(' ', '_')}_total", "channel"
            )
            for name in names
        }

    dashboard = DashboardBuilder("topic", "Topic")
    dashboard.add_variable("topic", f"label_values(nsq_topic_depth{{{CLUSTER_SELECTOR}}}, topic)")
    dashboard.add_row(
        "Throughput and backlog",
        build_line_chart(
            "Published and finished",
            RATE_UNIT,
            {
                "published": topic.sum_rate(PUBLISHED_METRIC),
                "{{channel}}": topic.sum_rate(FINISHED_METRIC, "channel"),
            },
        ),
        build_line_chart("Queued", "short", build_channel_gauges("nsq_channel_depth")),
        build_line_chart(
            "Oldest message", "s", build_channel_gauges(AGE_METRIC, "max"), AGE_DESCRIPTION
        ),
    )
    dashboard.add_row(
        "Consumers",
        build_line_chart(
            "Consumers", "short", build_channel_gauges("nsq_channel_consumers", "max")
        ),
        build_line_chart("In flight", "short", build_channel_gauges("nsq_channel_in_flight")),
        build_line_chart(
            "At a limit",
            "short",
            {
                "{{channel}} " + setting: topic.aggregate(f"nsq_channel_{name}", "channel", "max")
                for setting, name in [
                    ("rateLimit", "rate_limited"),
                    ("maxInFlight", "in_flight_limited"),
                ]
            },
            "1 while the setting keeps queued messages from a ready consumer.",
        ),
        build_line_chart(
            "End-to-end latency",
            "s",
            {
                f"{{{{channel}}}} p{percentile}": topic.estimate_quantile(
                    percentile / 100, "nsq_channel_latency_seconds", "channel"
                )
                for percentile in (50, 99)
            },
        ),
    )
    dashboard.add_row(
        "Failures",
        build_line_chart(
            "Retries", RATE_UNIT, build_channel_rates("requeued", "timed out", "backed off")
        ),
        build_line_chart("Deferred", "short", build_channel_gauges("nsq_channel_deferred")),
        build_line_chart(
            "Dead letters", RATE_UNIT, build_channel_rates("dead lettered", "redriven")
        ),
        build_line_chart(
            "Edited messages",
            RATE_UNIT,
            build_channel_rates("deleted", "retried"),
            "Single messages that an administrator deleted or retried.",
        ),
    )
    dashboard.add_row(
        "Ingress and storage",
        build_line_chart(
            "Enqueued",
            RATE_UNIT,
            build_channel_rates("messages"),
            "A message that is handed off counts once.",
        ),
        build_line_chart(
            "Filtered and dropped",
            RATE_UNIT,
            build_channel_rates("filtered", "dropped", "discarded", "lost")
            | {"duplicates": topic.sum_rate("nsq_topic_duplicates_total")},
        ),
        build_line_chart(
            "Topic depth",
            "short",
            {
                "queued": topic.aggregate("nsq_topic_depth"),
                "retained": topic.aggregate("nsq_topic_retained"),
            },
            "A topic queues messages while it has no channel, awaits a hub, or is paused.",
        ),
        build_line_chart(
            "Log size",
            "bytes",
            {"size": topic.aggregate("nsq_topic_log_bytes")},
            "Followers' replicas are not counted.",
        ),
    )
    return dashboard


def build_brokers_dashboard() -> DashboardBuilder:
    """Builds the dashboard of disks, inter-broker traffic, processes and the operator."""
    cluster = QueryBuilder(CLUSTER_SELECTOR)
    operator = QueryBuilder('component="operator"')
    # The operator's series have no `nsq_cluster` label.
    cluster_and_operator = QueryBuilder('nsq_cluster=~"$cluster|"')

    def select_top_pods(query: str) -> dict[str, str]:
        return {"{{pod}}": select_top_10(query)}

    disk_used = cluster.aggregate("nsq_disk_used_bytes", "pod")
    disk_limit = cluster.aggregate("nsq_disk_limit_bytes", "pod")
    expiry_metric = "nsq_certificate_expiry_timestamp_seconds"
    dashboard = DashboardBuilder("brokers", "Brokers and operator")
    dashboard.add_row(
        "Disks (top 10)",
        build_line_chart(
            "Disk quota usage",
            "percentunit",
            select_top_pods(f"{disk_used} / {disk_limit}"),
            "A hub's usage includes its replicas of other hubs' shards.",
        ),
        build_line_chart(
            "Replica size",
            "bytes",
            {
                "{{pod}} shard {{shard}}": select_top_10(
                    cluster.aggregate("nsq_replica_stored_bytes", "pod, shard")
                )
            },
        ),
        build_line_chart(
            "fsync p99",
            "s",
            select_top_pods(cluster.estimate_quantile(0.99, "nsq_fsync_duration_seconds", "pod")),
        ),
    )
    dashboard.add_row(
        "Inter-broker traffic",
        build_line_chart(
            "Handoff",
            RATE_UNIT,
            {
                "received by hubs": cluster.sum_rate("nsq_topic_received_total"),
                "rejections": cluster.sum_rate("nsq_topic_handoff_refusals_total"),
            },
        ),
        build_line_chart(
            "Prefetched", RATE_UNIT, {"delivered": cluster.sum_rate("nsq_channel_borrowed_total")}
        ),
        build_line_chart(
            "Brokers",
            "short",
            {
                "{{role}} {{state}}": cluster.aggregate(
                    "nsq_discovery_brokers", "role, state", "max"
                )
            },
        ),
    )
    dashboard.add_row(
        "Processes (top 10)",
        build_line_chart(
            "Memory",
            "bytes",
            select_top_pods(cluster.aggregate("process_resident_memory_bytes", "pod")),
        ),
        build_line_chart(
            "CPU cores",
            "short",
            select_top_pods(cluster.sum_rate("process_cpu_seconds_total", "pod")),
        ),
        build_line_chart(
            "Lookups",
            RATE_UNIT,
            select_top_pods(cluster.sum_rate("nsq_discovery_lookups_total", "pod")),
        ),
    )
    dashboard.add_row(
        "Operator",
        build_line_chart(
            "Reconciles",
            RATE_UNIT,
            {
                "all": operator.sum_rate("nsq_operator_reconciles_total"),
                "failed": operator.sum_rate("nsq_operator_reconcile_errors_total"),
            },
        ),
        build_line_chart(
            "Injections",
            RATE_UNIT,
            {"{{outcome}}": operator.sum_rate("nsq_operator_injections_total", "outcome")},
        ),
        build_line_chart(
            "Time until a certificate expires",
            "s",
            {
                "{{certificate}}": cluster_and_operator.aggregate(
                    expiry_metric, "certificate", "min"
                )
                + " - time()"
            },
        ),
    )
    return dashboard


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    for dashboard in (
        build_cluster_dashboard(),
        build_topic_dashboard(),
        build_brokers_dashboard(),
    ):
        (output_directory / f"{dashboard.name}.json").write_text(dashboard.to_json())
