//! The UI's static files, which are embedded in the binary.

use axum::Router;
use axum::http::header;
use axum::routing::get;

macro_rules! embed_files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../static/", $name)))),*] };
}

/// The name and the content of each file.
const FILES: &[(&str, &str)] = &embed_files!(
    "index.html" "icon.svg" "style.css" "actions.js" "api.js" "app.js" "body.js" "brokers.js"
    "chart.js" "dialog.js" "discard.js" "dom.js" "edits.js" "findings.js" "format.js" "history.js"
    "message-row.js" "messages.js" "overview.js" "patch.js" "poll.js" "priorities.js" "replay.js"
    "request.js" "router.js" "search-form.js" "search.js" "shards.js" "table.js" "tabs.js"
    "time-input.js" "topic.js" "widgets.js"
);

/// Builds a router that serves `index.html` at `/`, and every other file at its name.
pub(crate) fn build_router() -> Router {
    FILES.iter().fold(Router::new(), |router, &(name, content)| {
        let (path, content_type) = match name.rsplit('.').next() {
            Some("html") => ("", "text/html; charset=utf-8"),
            Some("css") => (name, "text/css; charset=utf-8"),
            Some("svg") => (name, "image/svg+xml"),
            _ => (name, "text/javascript; charset=utf-8"),
        };
        let get_file = async move || ([(header::CONTENT_TYPE, content_type)], content);
        router.route(&format!("/{path}"), get(get_file))
    })
}
