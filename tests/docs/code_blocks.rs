//! No example escapes its test.

use crate::page::Page;

/// The files whose doctests are made from pages of the manual.
const DOCTESTS: [&str; 2] =
    [include_str!("../../src/lib.rs"), include_str!("../../crates/burn/src/lib.rs")];

/// With another word after the fence, such as `rust,ignore` or `py`, no test would take the block.
const LANGUAGES: [&str; 6] = ["rust", "rust,no_run", "python", "sh", "text", "yaml"];

#[test]
fn every_block_has_a_known_language() {
    for page in Page::all() {
        for language in &page.languages {
            assert!(LANGUAGES.contains(&&**language), "{} has {language:?}", page.path.display());
        }
    }
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    for page in Page::all() {
        let has_rust = page.languages.iter().any(|language| language.starts_with("rust"));
        let include = format!("../{}\")]", page.path.display());
        let is_included = DOCTESTS.iter().any(|source| source.contains(&include));
        assert!(is_included || !has_rust, "no lib.rs includes {}", page.path.display());
    }
}
