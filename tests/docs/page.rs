//! Finds the manual's pages, and tells their prose from their code blocks.

use std::fs;
use std::path::{Path, PathBuf};

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

pub struct Page {
    /// The path from the root of the repository.
    pub path: PathBuf,
    /// The lines outside code blocks.
    pub prose: Vec<String>,
    /// For each code block, what follows its opening fence, such as `rust,no_run`.
    pub languages: Vec<String>,
}

impl Page {
    pub fn read(path: &Path) -> Self {
        let text = fs::read_to_string(root().join(path)).unwrap();
        let mut page = Self { path: path.to_owned(), prose: Vec::new(), languages: Vec::new() };
        let mut is_in_block = false;
        for line in text.lines() {
            if let Some(language) = line.trim_start().strip_prefix("```") {
                if !is_in_block {
                    page.languages.push(language.to_owned());
                }
                is_in_block = !is_in_block;
            } else if !is_in_block {
                page.prose.push(line.to_owned());
            }
        }
        assert!(!is_in_block, "{} ends within a code block", path.display());
        page
    }

    /// The pages at the root and under `docs/`.
    pub fn all() -> Vec<Self> {
        let mut pages = Vec::new();
        for folder in ["", "docs", "docs/command"] {
            for entry in fs::read_dir(root().join(folder)).unwrap() {
                let path = Path::new(folder).join(entry.unwrap().file_name());
                if path.extension().is_some_and(|extension| extension == "md") {
                    pages.push(Self::read(&path));
                }
            }
        }
        pages
    }
}
