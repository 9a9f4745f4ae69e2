//! The pages in `docs/command` are the command's own help. This writes them anew:
//!
//! ```sh
//! UPDATE_DOCS=1 cargo test --test docs command_pages
//! ```

use std::fs;
use std::process::Command;

use crate::page::root;

const NOTICE: &str = "<!-- Generated from --help. See CONTRIBUTING.md. -->";

fn help(subcommand: &str) -> String {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
    // These would change the width and the colours.
    command.env_remove("COLUMNS").env("NO_COLOR", "1");
    let output = command.args(subcommand.split_whitespace()).arg("--help").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The names that a help lists under "Commands:".
fn subcommands(help: &str) -> impl Iterator<Item = &str> {
    let list = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let entries = list.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    entries.filter_map(|line| line.split_whitespace().next()).filter(|name| *name != "help")
}

/// The section of a subcommand, followed by those of its own subcommands.
fn sections(subcommand: &str) -> String {
    let help = help(subcommand);
    let level = "#".repeat(subcommand.split(' ').count());
    let lines: Vec<_> = help.trim_end().lines().map(str::trim_end).collect();
    let mut text =
        format!("\n{level} ringfuse {subcommand}\n\n```text\n{}\n```\n", lines.join("\n"));
    for inner in subcommands(&help) {
        text += &sections(&format!("{subcommand} {inner}"));
    }
    text
}

#[test]
fn each_subcommand_has_a_page_with_its_present_help() {
    let folder = root().join("docs/command");
    let overview = help("");
    for subcommand in subcommands(&overview) {
        let path = folder.join(subcommand).with_extension("md");
        let page = format!("{NOTICE}\n{}", sections(subcommand));
        if std::env::var_os("UPDATE_DOCS").is_some() {
            fs::write(&path, &page).unwrap();
        }
        assert!(
            fs::read_to_string(&path).is_ok_and(|stored| stored == page),
            "{} is stale. Run `UPDATE_DOCS=1 cargo test --test docs command_pages`",
            path.display()
        );
    }
    let pages = fs::read_dir(&folder).unwrap().count();
    assert_eq!(pages, subcommands(&overview).count(), "a page has no subcommand");
}
