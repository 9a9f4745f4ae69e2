//! Parts of messages that list many things in a few words.

/// How many operations a list names.
const OPERATIONS_SHOWN: usize = 3;

/// Joins the first `shown` parts, and says how many more there are.
pub(crate) fn abridge(
    parts: impl ExactSizeIterator<Item = String>,
    shown: usize,
    separator: &str,
) -> String {
    let more = parts
        .len()
        .checked_sub(shown)
        .filter(|&more| more > 0)
        .map(|more| format!("and {more} more"));
    parts.take(shown).chain(more).collect::<Vec<_>>().join(separator)
}

/// Names the first few of `count` operations, as in `9 operations: allreduce "a", "b", "c" and 6 more`.
pub(crate) fn list_operations<'a>(titles: impl Iterator<Item = &'a str>, count: usize) -> String {
    let mut shown = Vec::new();
    let mut last_kind = None;
    for title in titles.take(OPERATIONS_SHOWN) {
        let kind = title.find(" \"").map(|end| &title[..=end]);
        let is_repeated = std::mem::replace(&mut last_kind, kind) == kind;
        shown.push(&title[kind.filter(|_| is_repeated).map_or(0, str::len)..]);
    }
    match count - shown.len() {
        0 => shown.join(", "),
        more => format!("{count} operations: {} and {more} more", shown.join(", ")),
    }
}

/// Ends each sentence with a full stop, and starts each further one on a new line with a capital.
pub fn paragraph(sentences: &[String]) -> String {
    let mut text = String::new();
    for sentence in sentences {
        let start = text.len();
        text += if start == 0 { "" } else { "\n  " };
        text += sentence;
        if start > 0
            && let Some(initial) = text.get_mut(start + 3..start + 4)
        {
            initial.make_ascii_uppercase();
        }
        text += ".";
    }
    text
}
