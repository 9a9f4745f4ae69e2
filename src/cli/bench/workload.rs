//! A workload is what a benchmark sends: one tensor of a given size, or the tensors of a training step.

use std::path::Path;

use bytesize::ByteSize;
use proto::DType;

use super::workload_file;
use crate::cli::text_file;

const MAX_BYTES: ByteSize = ByteSize::gib(64);
const MAX_FILE_MIB: u64 = 64;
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
    /// `argument` is a file, a built-in name or a size. If a file of that name exists, it is the file.
    pub fn parse(argument: &str) -> Result<Self, String> {
        let path = Path::new(argument);
        let letters = |name: &str| name.to_lowercase().replace(['-', '_', ' '], "");
        let built_in = BUILT_IN.iter().find(|(name, _)| letters(name) == letters(argument));
        let (name, size) = match (path.is_file(), built_in, argument.parse()) {
            (false, Some(&(name, text)), _) => {
                (name.to_owned(), Size::Lengths(workload_file::parse(text)?))
            }
            (false, _, Ok(ByteSize(bytes))) => (argument.replace(' ', ""), Size::Bytes(bytes)),
            _ => {
                let name = path.file_prefix().unwrap_or_default().to_string_lossy();
                (
                    name.replace(char::is_whitespace, "_"),
                    Size::Lengths(workload_file::parse(&read(path)?)?),
                )
            }
        };
        Ok(Self { name, size })
    }

    /// The number of elements of each tensor, when the elements have this type.
    pub fn lengths(&self, dtype: DType) -> Result<Vec<usize>, String> {
        let name = &self.name;
        let size = dtype.size() as u64;
        let lengths = match self.size {
            Size::Bytes(bytes) if bytes % size == 0 => &[bytes / size][..],
            Size::Bytes(bytes) => {
                let problem = format!("{bytes} bytes are not a whole number of {dtype} elements");
                return Err(format!("{name}: {problem}"));
            }
            Size::Lengths(ref lengths) => lengths,
        };
        let elements = lengths.iter().fold(0_u64, |sum, &length| sum.saturating_add(length));
        if ByteSize(elements.saturating_mul(size)) > MAX_BYTES {
            return Err(format!("{name} is over the limit of {MAX_BYTES} for each rank"));
        }
        Ok(lengths.iter().map(|&length| length as usize).collect())
    }
}

fn read(path: &Path) -> Result<String, String> {
    let neither = "it is neither a size, such as 64MiB, nor resnet50, bert-base or small-1000";
    let unreadable = |why| format!("{neither}, nor a text file that can be read: {why}");
    // Each rank reads the file for itself, which would not work with a pipe.
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err("it is not a regular file".to_owned());
    }
    let file = std::fs::File::open(path).map_err(unreadable)?;
    text_file::read_from(file, MAX_FILE_MIB).map_err(|why| why.to_string())
}
