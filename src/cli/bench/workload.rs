//! What a benchmark moves: one tensor of a given size, or the tensors of a training step.

use std::io::Read;
use std::path::Path;

use bytesize::ByteSize;

use super::case::word;
use super::value::Type;

const MOST_BYTES: u64 = 64 << 30;
const MOST_TENSORS: usize = 1_000_000;
const MOST_FILE_BYTES: u64 = 64 << 20;
const BUILT_IN: [(&str, &str); 3] = [
    ("resnet50", include_str!("../../../benches/workloads/resnet50.txt")),
    ("bert-base", include_str!("../../../benches/workloads/bert-base.txt")),
    ("small-1000", include_str!("../../../benches/workloads/small-1000.txt")),
];

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    size: Size,
}

#[derive(Clone)]
enum Size {
    Bytes(u64),
    /// The number of elements of each tensor.
    Lengths(Vec<u64>),
}

impl Workload {
    /// A file wins over what else its name could mean.
    pub fn parse(argument: &str) -> Result<Self, String> {
        let path = Path::new(argument);
        let letters = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let built_in = BUILT_IN.iter().find(|(name, _)| letters(name) == letters(argument));
        let (name, size) = match (built_in, argument.parse()) {
            (Some((name, text)), _) if !path.is_file() => {
                ((*name).to_owned(), Size::Lengths(lengths(text)?))
            }
            (_, Ok(ByteSize(bytes))) if !path.is_file() => {
                (argument.replace(' ', ""), Size::Bytes(bytes))
            }
            _ => {
                let name = path.file_prefix().unwrap_or_default().to_string_lossy();
                (name.replace(char::is_whitespace, "_"), Size::Lengths(lengths(&read(path)?)?))
            }
        };
        Ok(Self { name, size })
    }

    pub fn lengths(&self, element: Type) -> Result<Vec<usize>, String> {
        let (name, size) = (&self.name, element.size() as u64);
        let lengths = match self.size {
            Size::Bytes(bytes) if bytes % size != 0 => {
                return Err(format!(
                    "{name}: {bytes} bytes are not a whole number of {} elements",
                    word(&element)
                ));
            }
            Size::Bytes(bytes) => &[bytes / size][..],
            Size::Lengths(ref lengths) => lengths,
        };
        let elements = lengths.iter().fold(0_u64, |sum, &length| sum.saturating_add(length));
        if elements.saturating_mul(size) > MOST_BYTES {
            return Err(format!(
                "{name} is over the limit of {} for each rank",
                ByteSize(MOST_BYTES)
            ));
        }
        Ok(lengths.iter().map(|&length| length as usize).collect())
    }
}

fn read(path: &Path) -> Result<String, String> {
    let unreadable = |why| {
        format!(
            "it is neither a size, such as 64MiB, nor resnet50, bert-base or small-1000, nor a text file that can be read: {why}"
        )
    };
    // Each rank reads it for itself, which a pipe would not allow.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err("it is not a regular file".to_owned());
    }
    let mut text = String::new();
    std::fs::File::open(path)
        .and_then(|file| file.take(MOST_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(unreadable)?;
    if text.len() as u64 > MOST_FILE_BYTES {
        return Err(format!("the file is over the limit of {}", ByteSize(MOST_FILE_BYTES)));
    }
    Ok(text)
}

/// Counts are separated by line ends, spaces, commas or semicolons. Lines that start with a word
/// are a title if they come first, and `#` starts a comment.
fn lengths(text: &str) -> Result<Vec<u64>, String> {
    let mut lengths = Vec::new();
    for (index, line) in text.trim_start_matches('\u{feff}').lines().enumerate() {
        let content = line.split('#').next().unwrap_or_default();
        let is_separator = |c: char| c.is_whitespace() || matches!(c, ',' | ';' | '"');
        let fields: Vec<&str> =
            content.split(is_separator).filter(|field| !field.is_empty()).collect();
        if lengths.is_empty()
            && fields.first().is_some_and(|field| field.starts_with(char::is_alphabetic))
        {
            continue;
        }
        let complain = |why: &str| {
            format!(
                "line {}, {:?}: {why}",
                index + 1,
                line.trim().chars().take(60).collect::<String>()
            )
        };
        if fields.len() > 1
            && fields[0].len() <= 3
            && fields[1..].iter().all(|field| field.len() == 3)
        {
            return Err(complain(
                "this could be one count or several. Write one on each line, with no separators inside it",
            ));
        }
        for field in fields {
            lengths.push(
                field
                    .parse()
                    .map_err(|_| complain("expected a count of elements, in digits alone"))?,
            );
        }
        if lengths.len() > MOST_TENSORS {
            return Err(format!("the file lists more than the limit of {MOST_TENSORS} tensors"));
        }
    }
    if lengths.is_empty() {
        return Err(
            "the file lists no tensors. Write each tensor's count of elements on a line of its own"
                .to_owned(),
        );
    }
    Ok(lengths)
}
