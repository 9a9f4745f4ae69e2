//! What a benchmark reduces: one tensor of a given size, or the tensors that a file lists.

use std::io::Read;
use std::path::Path;

use bytesize::ByteSize;

const ELEMENT_BYTES: u64 = size_of::<f32>() as u64;
const MOST_BYTES: u64 = 64 << 30;
const MOST_TENSORS: usize = 1_000_000;
const MOST_FILE_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct Workload {
    pub name: String,
    /// The number of f32 elements of each tensor.
    pub lengths: Vec<usize>,
}

impl Workload {
    pub fn parse(argument: &str) -> Result<Self, String> {
        let path = Path::new(argument);
        let (name, lengths) = match argument.parse::<ByteSize>() {
            Ok(ByteSize(bytes)) if !path.is_file() => {
                if bytes % ELEMENT_BYTES != 0 {
                    return Err(format!("{bytes} bytes are not a whole number of f32 elements"));
                }
                (argument.replace(' ', ""), vec![bytes / ELEMENT_BYTES])
            }
            _ => {
                let name = path.file_prefix().unwrap_or_default().to_string_lossy();
                (name.replace(char::is_whitespace, "_"), lengths(&read(path)?)?)
            }
        };
        let bytes = lengths
            .iter()
            .fold(0_u64, |sum, &length| sum.saturating_add(length))
            .saturating_mul(ELEMENT_BYTES);
        if bytes > MOST_BYTES {
            return Err(format!("it is over the limit of {} for each rank", ByteSize(MOST_BYTES)));
        }
        Ok(Self { name, lengths: lengths.into_iter().map(|length| length as usize).collect() })
    }

    pub fn bytes(&self) -> u64 {
        self.lengths.iter().sum::<usize>() as u64 * ELEMENT_BYTES
    }
}

fn read(path: &Path) -> Result<String, String> {
    let unreadable = |why| {
        format!("it is neither a size, such as 64MiB, nor a text file that can be read: {why}")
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
