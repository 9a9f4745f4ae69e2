//! Links lead somewhere, and every page can be found.

use std::path::Path;

use crate::page::{Page, root};

/// The targets of a page's links within the repository, such as `gpu.md#fusion`.
fn targets(page: &Page) -> Vec<&str> {
    let after_labels = page.prose.iter().flat_map(|line| line.split("](").skip(1));
    let targets = after_labels.map(|rest| rest.split_once(')').expect("the link is closed").0);
    targets.filter(|target| !target.starts_with("https://")).collect()
}

/// The anchor that GitHub gives to a heading.
fn anchor_of(heading: &str) -> String {
    let words = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
}

fn leads_somewhere(page: &Path, target: &str) -> bool {
    let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
    let path = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if !root().join(&path).exists() {
        return false;
    }
    let is_the_heading = |line: &String| line.starts_with('#') && anchor_of(line) == anchor;
    anchor.is_empty() || Page::read(&path).prose.iter().any(is_the_heading)
}

#[test]
fn every_link_leads_to_a_file_and_to_a_heading_in_it() {
    let mut broken = Vec::new();
    for page in Page::all() {
        for target in targets(&page) {
            if !leads_somewhere(&page.path, target) {
                broken.push(format!("{}: {target}", page.path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "these links are broken: {broken:#?}");
}

#[test]
fn a_missing_file_or_heading_is_a_broken_link() {
    let readme = Path::new("README.md");
    assert!(leads_somewhere(readme, "#limits"));
    assert!(!leads_somewhere(readme, "#absent"));
    assert!(!leads_somewhere(readme, "docs/absent.md"));
}

#[test]
fn the_readme_links_to_every_page() {
    let readme = Page::read(Path::new("README.md"));
    let linked = targets(&readme);
    for page in Page::all().iter().filter(|page| page.path != readme.path) {
        let path = page.path.to_str().unwrap();
        assert!(linked.contains(&path), "the README does not link to {path}");
    }
}
