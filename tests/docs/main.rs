//! Checks of the manual: its links, its code blocks, and the pages that are made from `--help`.
//!
//! The Rust examples run as doctests, and the Python ones in `tests/python/test_docs.py`.

mod code_blocks;
mod command_pages;
mod links;
mod page;
