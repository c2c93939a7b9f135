//! The results as Markdown tables.

use super::{format_cell, format_failures, format_gain, format_target_result};
use crate::loads::MATRIX_GROUPS;
use crate::measurement::{LoadResult, Metric};
use crate::server::Server::{Floor, Go, JetStream, JetStreamFsync, Nats, Null, Ours};

/// Renders two tables per group, for rates and for other metrics, followed by a comparison with the
/// stubs and NATS. The main groups start with an overview.
pub fn render_markdown(results: &[LoadResult], failures: &[String]) -> String {
    let mut text = String::new();
    for group in results.chunk_by(|item, next| item.group == next.group) {
        let (rates, others): (Vec<_>, Vec<_>) =
            group.iter().partition(|result| result.load.primary_metric() == Metric::Rate);
        let (initial, rest) = group[0].group.split_at(1);
        text += &format!("## {}{rest}\n\n", initial.to_uppercase());
        if MATRIX_GROUPS.contains(&group[0].group) {
            text += &format_overview(group);
        }
        let titles = ["Rate", "Go's", "Gain", "CPU each", "Go's", "Peak memory", "Go's"];
        text += &format_table(&titles, true, rates.into_iter().map(build_rate_row));
        text += &format_table(
            &["Figure", "Ours", "Go's", "Gain"],
            true,
            others.into_iter().map(build_metric_row),
        );
    }
    let servers = [Ours, Floor, Null, Nats, JetStream, JetStreamFsync];
    let rows = results.iter().filter_map(|result| {
        let mut cells = servers.map(|server| format_cell(result, server, Metric::Rate)).to_vec();
        let has_others = cells[1..].iter().any(|cell| !cell.is_empty());
        cells.push(format_cell(result, Ours, Metric::ClientCpuPercent));
        has_others.then_some((result, cells))
    });
    let titles = [
        "Ours",
        "Floor",
        "Null",
        "NATS core",
        "JetStream",
        "With fsync",
        "Generator's CPU with ours",
    ];
    let comparison = format_table(&titles, false, rows);
    if !comparison.is_empty() {
        text += &format!("## Beside the floor, the null server and NATS\n\n{comparison}");
    }
    format!("{}\n{}", text.trim_end(), format_failures(failures))
}

/// Renders rates with a column for each workload, and a row for each path and each peer.
fn format_overview(results: &[LoadResult]) -> String {
    let columns = Vec::from_iter(
        results.chunk_by(|result, next| result.load.description == next.load.description),
    );
    let format_row = |title: &str, format_column: &dyn Fn(&[LoadResult]) -> String| {
        let cells = Vec::from_iter(columns.iter().map(|column| format_column(column)));
        let has_cells = cells.iter().any(|cell| !cell.is_empty());
        if has_cells { format!("| {title} | {} |\n", cells.join(" | ")) } else { String::new() }
    };
    let mut text = format_row("Server", &|column| column[0].load.description.into())
        + &format_row("---", &|_| "---:".into());
    let mut paths = Vec::new();
    for path in results.iter().map(|result| result.load.format_path()) {
        if !paths.contains(&path) {
            text += &format_row(&path, &|column| {
                let result = column.iter().find(|result| result.load.format_path() == path);
                result.map(format_rate_and_gain).unwrap_or_default()
            });
            paths.push(path);
        }
    }
    for peer in [Go, JetStream, JetStreamFsync, Nats] {
        text +=
            &format_row(&peer.to_string(), &|column| format_cell(&column[0], peer, Metric::Rate));
    }
    text + "\n"
}

fn format_rate_and_gain(result: &LoadResult) -> String {
    let gain = result.compute_gain(Go, Metric::Rate);
    let gain = gain.map(|gain| format!(" ({} Go)", format_gain(gain)));
    format_cell(result, Ours, Metric::Rate) + &gain.unwrap_or_default()
}

type Row<'a> = (&'a LoadResult, Vec<String>);

fn build_rate_row(result: &LoadResult) -> Row<'_> {
    let pair = |metric| [Ours, Go].map(|server| format_cell(result, server, metric));
    let gain = [format_gain_cell(result, Metric::Rate)];
    (result, [&pair(Metric::Rate)[..], &gain, &pair(Metric::Cpu), &pair(Metric::Peak)].concat())
}

fn build_metric_row(result: &LoadResult) -> Row<'_> {
    let join_metrics = |show: &dyn Fn(Metric) -> String| {
        Vec::from_iter(result.servers[0].1.keys().copied().map(show)).join("<br>")
    };
    let cells = vec![
        join_metrics(&|metric| metric.label().0.into()),
        join_metrics(&|metric| format_cell(result, Ours, metric)),
        join_metrics(&|metric| format_cell(result, Go, metric)),
        join_metrics(&|metric| format_gain_cell(result, metric)),
    ];
    (result, cells)
}

fn format_gain_cell(result: &LoadResult, metric: Metric) -> String {
    match result.compute_gain(Go, metric) {
        Some(loss @ ..1.0) => format!("**{}**", format_gain(loss)),
        gain => gain.map(format_gain).unwrap_or_default(),
    }
}

/// Renders a table, or an empty string if there are no rows.
fn format_table<'a>(
    titles: &[&str],
    has_targets: bool,
    rows: impl Iterator<Item = Row<'a>>,
) -> String {
    let last = |cell: &str| if has_targets { format!(" {cell} |") } else { String::new() };
    let rows = String::from_iter(rows.map(|(result, cells)| {
        let target_results = result.check_targets();
        let target_results = Vec::from_iter(
            target_results.iter().map(|item| format_target_result(item, "**missed**")),
        );
        format!(
            "| {} | {} |{}\n",
            result.load.format_title(),
            cells.join(" | "),
            last(&target_results.join("<br>"))
        )
    }));
    let head = format!("| Load | {} |{}", titles.join(" | "), last("Target"));
    let rule = format!("| --- |{}{}", " ---: |".repeat(titles.len()), last("---"));
    if rows.is_empty() { rows } else { format!("{head}\n{rule}\n{rows}\n") }
}
