//! The results as plain text, as Markdown and as a chart.

mod chart;
mod markdown;

pub use chart::render_chart;
pub use markdown::render_markdown;

use crate::measurement::{LoadResult, Metric, TargetResult, format_number};
use crate::server::Server;

/// Prints one load's measurements and target results.
pub fn print_result(result: &LoadResult) {
    let LoadResult { load, servers, .. } = result;
    let line = |name: &str, cells: &mut dyn Iterator<Item = String>| {
        println!("  {name:20}{}", String::from_iter(cells.map(|cell| format!("{cell:>16}"))));
    };
    let metrics = || servers[0].1.keys();
    println!("\n{}: {}", load.name, load.format_title());
    let labels = metrics().map(|metric| metric.label().0).chain(["our gain"]);
    line("", &mut labels.map(String::from));
    for (server, _) in servers {
        let gain =
            result.compute_gain(*server, load.primary_metric()).filter(|_| *server != Server::Ours);
        let cells = metrics().map(|metric| format_cell(result, *server, *metric));
        line(&server.to_string(), &mut cells.chain(gain.map(format_gain)));
    }
    result
        .check_targets()
        .iter()
        .for_each(|target_result| println!("  {}", format_target_result(target_result, "MISSED")));
}

/// Prints the names of the loads that missed a target, and the runs that failed.
pub fn print_summary(results: &[LoadResult], failures: &[String]) {
    let has_miss = |result: &&LoadResult| {
        result.check_targets().iter().any(|target_result| !target_result.is_met)
    };
    let names = Vec::from_iter(results.iter().filter(has_miss).map(|result| result.load.name));
    if !names.is_empty() {
        println!("\nTargets were missed in: {}", names.join(" "));
    }
    print!("{}", format_failures(failures));
}

fn format_failures(failures: &[String]) -> String {
    match failures {
        [] => String::new(),
        _ => format!("\nThese runs failed: {}.\n", failures.join("; ")),
    }
}

fn format_gain(gain: f64) -> String {
    format!("{}×", format_number(gain))
}

fn format_target_result(target_result: &TargetResult, missed: &str) -> String {
    format!("{}: {}", target_result.target, if target_result.is_met { "met" } else { missed })
}

fn format_cell(result: &LoadResult, server: Server, metric: Metric) -> String {
    result.get_value(server, metric).map(|value| metric.format_value(value)).unwrap_or_default()
}
