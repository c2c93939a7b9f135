//! Checks that the tables in `docs/nsqd.md` match the flags, and regenerates them.

use std::fmt::Write;

use clap::{Arg, ArgAction};

const PAGE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/nsqd.md");
const GENERATED_MARKER: &str =
    "<!-- The rest is generated: UPDATE_DOCS=1 cargo test -p nsqd --lib -->\n";

#[test]
fn flag_reference_is_up_to_date() {
    let page = std::fs::read_to_string(PAGE_PATH).unwrap();
    let (introduction, _) =
        page.split_once(GENERATED_MARKER).expect("docs/nsqd.md contains the marker comment");
    let expected = format!("{introduction}{GENERATED_MARKER}{}", format_tables());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE_PATH, expected).unwrap();
    } else {
        assert!(page == expected, "docs/nsqd.md is out of date; run this test with UPDATE_DOCS=1");
    }
}

fn format_tables() -> String {
    let command = super::load::create_command();
    let mut sections: Vec<(&str, String)> = Vec::new();
    for arg in command.get_arguments() {
        let heading = arg.get_help_heading().unwrap_or("General");
        match sections.iter_mut().find(|(section_heading, _)| *section_heading == heading) {
            Some((_, rows)) => rows.push_str(&format_row(arg)),
            None => sections.push((heading, format_row(arg))),
        }
    }
    let table_header = "| Flag | Default | Meaning |\n| --- | --- | --- |";
    sections
        .iter()
        .map(|(heading, rows)| format!("\n## {heading}\n\n{table_header}\n{rows}"))
        .collect()
}

fn format_row(arg: &Arg) -> String {
    let flag = arg.get_long().unwrap();
    let is_switch = arg.get_value_names().is_some_and(|names| names[0] == "BOOL");
    let value = match arg.get_value_names() {
        _ if is_switch => String::new(),
        Some(names) => format!("={}", names[0]),
        None => format!("={}", arg.get_id().as_str().to_uppercase()),
    };
    let help = arg.get_help().unwrap_or_else(|| panic!("--{flag} has no help")).to_string();
    let (mut description, default) =
        match (help.split_once(" [default: "), arg.get_default_values()) {
            (Some((help, default)), _) => {
                (help.to_owned(), default.trim_end_matches(']').to_owned())
            }
            (None, [default]) if !arg.is_hide_default_value_set() => {
                (help, format!("`{}`", default.display()))
            }
            _ => (help, String::new()),
        };
    description.push('.');
    let choices: Vec<_> =
        arg.get_possible_values().iter().map(|value| format!("`{}`", value.get_name())).collect();
    if !choices.is_empty() {
        write!(description, " One of {}.", choices.join(", ")).unwrap();
    }
    if arg.get_id().as_str() != flag.replace('-', "_") {
        let kind = if matches!(arg.get_action(), ArgAction::Append) { "list" } else { "key" };
        write!(description, " In the config file, the {kind} `{}`.", arg.get_id()).unwrap();
    }
    let cells = [format!("`--{flag}{value}`"), default, description];
    format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "))
}
