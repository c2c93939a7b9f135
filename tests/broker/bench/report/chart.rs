//! The results as an SVG bar chart.

use super::format_gain;
use crate::measurement::LoadResult;
use crate::server::Server;

const WIDTH: f64 = 980.0;
/// The x coordinates of the axis's ends. The margins hold the loads' names and the bars' values.
const SCALE: (f64, f64) = (590.0, WIDTH - 55.0);
const TOP: f64 = 62.0;
const ROW: f64 = 18.0;

/// Includes a background, because a page's theme may differ from the system's.
const STYLE: &str = "svg{font:12px system-ui,sans-serif;--page:#fff;--ink:#1f2328;--grid:#d8dee4}\
    @media(prefers-color-scheme:dark){svg{--page:#0d1117;--ink:#e6edf3;--grid:#30363d}}\
    text{fill:var(--ink)}line{stroke:var(--grid)}.even{stroke:var(--ink)}\
    .page{fill:var(--page)}.gain{fill:#2f81f7}.loss{fill:#e8590c}";

/// Draws a bar for each load's gain over Go nsqd, starting at 1×, on a logarithmic scale.
pub fn render_chart(results: &[LoadResult]) -> String {
    let gain = |result: &LoadResult| result.compute_gain(Server::Go, result.load.primary_metric());
    let mut bars = Vec::from_iter(
        results.iter().filter_map(|result| Some((gain(result)?, result.load.format_title()))),
    );
    bars.sort_by(|left_item, right_item| right_item.0.total_cmp(&left_item.0));
    let log_min = bars.last().map_or(1.0, |bar| bar.0).min(0.5).ln();
    let log_max = bars.first().map_or(1.0, |bar| bar.0).max(2.0).ln();
    let x = |gain: f64| {
        (SCALE.0 + (SCALE.1 - SCALE.0) * (gain.ln() - log_min) / (log_max - log_min)).round()
    };
    let bottom = TOP + ROW * bars.len() as f64;
    let text = |x: f64, y: f64, anchor: &str, content: &str| {
        format!("<text x='{x}' y='{y}' text-anchor='{anchor}'>{content}</text>\n")
    };

    let height = bottom + 28.0;
    let mut svg = format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {height}' width='{WIDTH}'>\n\
         <style>{STYLE}</style>\n<rect class='page' width='100%' height='100%' rx='6'/>\n"
    );
    let title = "How many times better than Go nsqd: in rate, or else in time or memory";
    svg += &text(
        WIDTH / 2.0,
        26.0,
        "middle",
        &format!("<tspan font-size='15' font-weight='600'>{title}</tspan>"),
    );
    let ticks = [0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0];
    for tick in ticks.into_iter().filter(|tick: &f64| (log_min..=log_max).contains(&tick.ln())) {
        let (x, class) = (x(tick), if tick == 1.0 { " class='even'" } else { "" });
        svg += &format!("<line{class} x1='{x}' x2='{x}' y1='{}' y2='{bottom}'/>\n", TOP - 4.0);
        svg.extend([TOP - 9.0, bottom + 15.0].map(|y| text(x, y, "middle", &format!("{tick}×"))));
    }
    for (row, (gain, description)) in bars.into_iter().enumerate() {
        let (y, left, right) = (TOP + ROW * row as f64, x(gain.min(1.0)), x(gain.max(1.0)));
        let (class, width) = (if gain < 1.0 { "loss" } else { "gain" }, (right - left).max(1.0));
        svg += &format!(
            "<rect class='{class}' x='{left}' y='{}' width='{width}' height='12'/>\n",
            y + 2.0
        );
        svg += &text(SCALE.0 - 12.0, y + 12.0, "end", &description);
        svg += &text(right + 5.0, y + 12.0, "start", &format_gain(gain));
    }
    svg + "</svg>\n"
}
