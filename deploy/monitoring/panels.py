"""Builders for the dashboards and their panels, on top of the Grafana Foundation SDK."""

from string import ascii_uppercase

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as options
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = stat.Panel | table.Panel | timeseries.Panel

DATA_SOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
GRID_WIDTH = 24
TOPIC_DASHBOARD_URL = (
    "/d/kube-nsq-topic?${datasource:queryparam}&${cluster:queryparam}&${__url_time_range}"
)


def build_query(index: int, expression: str) -> prometheus.Dataquery:
    """Builds a Prometheus query whose reference ID is the letter at `index`: A, B and so on."""
    return (
        prometheus.Dataquery()
        .datasource(DATA_SOURCE)
        .ref_id(ascii_uppercase[index])
        .expr(expression)
    )


def build_stat_panel(
    title: str, unit: str, expression: str, warning_threshold: float | None = None
) -> Panel:
    """Builds a panel with the current value of `expression`, orange from `warning_threshold` up.

    It is an instant query, since the last value of a range may be from a series that has ended.
    """
    steps = [model.Threshold(color="green")]
    if warning_threshold is not None:
        steps.append(model.Threshold(value=warning_threshold, color="orange"))
    return (
        stat.Panel()
        .title(title)
        .unit(unit)
        .thresholds(dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps))
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .with_target(build_query(0, expression).instant())
    )


def build_line_chart(
    title: str, unit: str, queries: dict[str, str], description: str = ""
) -> Panel:
    """Builds a time series panel. `queries` maps each legend format to its PromQL expression."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .unit(unit)
        .min(0)
        .fill_opacity(8)
        .show_points(options.VisibilityMode.NEVER)
        .legend(common.VizLegendOptions().show_legend(True))
        .tooltip(
            common.VizTooltipOptions()
            .mode(options.TooltipDisplayMode.MULTI)
            .sort(options.SortOrder.DESCENDING)
        )
    )
    for index, (legend, expression) in enumerate(queries.items()):
        panel.with_target(build_query(index, expression).legend_format(legend))
    return panel


def build_table(title: str, columns: dict[str, tuple[str, str]]) -> Panel:
    """Builds a table of channels, sorted by the first of `columns` in descending order.

    `columns` maps each column header to its unit and PromQL expression.
    """
    sort_order = common.TableSortByFieldState().display_name(next(iter(columns))).desc(True)
    topic_link = {
        "title": "Open the topic",
        "url": TOPIC_DASHBOARD_URL + "&var-topic=${__value.raw:percentencode}",
    }
    panel = (
        table.Panel()
        .title(title)
        .sort_by([sort_order])
        .with_transformation(model.DataTransformerConfig(id_val="merge", options={}))
        .with_transformation(
            model.DataTransformerConfig(
                id_val="organize",
                options={"excludeByName": {"Time": True}, "indexByName": {"topic": 0}},
            )
        )
        .override_by_name("topic", [model.DynamicConfigValue("links", [topic_link])])
    )
    for index, (header, (unit, expression)) in enumerate(columns.items()):
        panel.with_target(build_query(index, expression).instant().format(PromQueryFormat.TABLE))
        panel.override_by_name(
            f"Value #{ascii_uppercase[index]}",
            [
                model.DynamicConfigValue("displayName", header),
                model.DynamicConfigValue("unit", unit),
            ],
        )
    return panel


class DashboardBuilder:
    """Builds the dashboard `kube-nsq-<name>`, with variables for the data source and cluster."""

    def __init__(self, name: str, title: str) -> None:
        self.name = name
        self.last_panel_id = 0
        dashboards_link = dashboard.DashboardLink("kube-nsq").type(
            model.DashboardLinkType.DASHBOARDS
        )
        self.builder = (
            dashboard.Dashboard(f"kube-nsq / {title}")
            .uid(f"kube-nsq-{name}")
            .tags(["kube-nsq"])
            .refresh("30s")
            .time("now-3h", "now")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .link(dashboards_link.tags(["kube-nsq"]).include_vars(True).keep_time(True))
            .with_variable(
                dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus")
            )
        )
        self.add_variable("cluster", "label_values(nsq_build_info, nsq_cluster)")

    def add_variable(self, name: str, values_query: str) -> None:
        """Adds the template variable `name`, whose options are the results of `values_query`."""
        self.builder.with_variable(
            dashboard.QueryVariable(name)
            .label(name.capitalize())
            .datasource(DATA_SOURCE)
            .query(values_query)
            .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
            .sort(model.VariableSort.ALPHABETICAL_ASC)
        )

    def add_row(self, title: str, *panels: Panel, height: int = 8) -> None:
        """Adds a row in which `panels` have equal widths."""
        self.builder.with_row(dashboard.Row(title).id(self.allocate_panel_id()))
        for panel in panels:
            panel.id(self.allocate_panel_id()).datasource(DATA_SOURCE)
            self.builder.with_panel(panel.span(GRID_WIDTH // len(panels)).height(height))

    def allocate_panel_id(self) -> int:
        """Returns a new ID, unique among the rows and panels of this dashboard."""
        self.last_panel_id += 1
        return self.last_panel_id

    def to_json(self) -> str:
        """Serializes the dashboard in Grafana's JSON format, with sorted keys."""
        return JSONEncoder(sort_keys=True, indent=1).encode(self.builder.build()) + "\n"
