//! Tensors in one buffer of bytes, as a commit keeps and sends them.
//!
//! A *bundle* is a sequence of *pieces*, each a header followed by the bytes of a tensor or of a share
//! of one. So bundles can be joined by appending one to the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::save::Entry;
use super::tensor::{Location, Slice, Tensor, overlap};
use super::{Placement, stored_type};
use crate::Result;
use crate::collective::row_share;
use crate::erased::DType;
use crate::error::error;

#[derive(Clone, Serialize, Deserialize)]
struct Header {
    name: String,
    dtype: DType,
    /// The shape and the size of the whole tensor.
    shape: Vec<usize>,
    bytes: usize,
    placement: Placement,
}

impl Header {
    fn append_to(&self, bundle: &mut Vec<u8>) {
        bundle.extend(postcard::to_stdvec(self).expect("names and numbers can be serialized"));
    }
}

/// The two bundles that a rank has of a commit.
#[derive(Default)]
pub(super) struct Bundles {
    /// What every rank has.
    pub common: Vec<u8>,
    /// What only this rank has.
    pub own: Vec<u8>,
}

impl Bundles {
    /// Copies the tensors that a rank has added to a checkpoint.
    pub fn of(entries: &[Entry<'_>]) -> Result<Self> {
        let mut bundles = Self::default();
        for entry @ Entry { name, dtype, shape, bytes, placement, .. } in entries {
            // The shares of an empty tensor hold nothing that could be lost with a rank.
            let placement = match placement {
                Placement::Share { .. } if *bytes == 0 => Placement::Replicated,
                other => other.clone(),
            };
            let Self { common, own } = &mut bundles;
            let bundle = if placement == Placement::Replicated { common } else { own };
            Header {
                name: name.clone(),
                dtype: *dtype,
                shape: shape.clone(),
                bytes: *bytes,
                placement,
            }
            .append_to(bundle);
            entry.stream(&mut |piece| {
                bundle.extend_from_slice(piece);
                Ok(())
            })?;
        }
        Ok(bundles)
    }
}

/// Divides the pieces of a rank's own bundle among the ranks of a job, whose size may be another.
/// `targets` has the bundles that go to each rank.
pub(super) fn divide(bundle: &[u8], targets: &mut [Bundles]) {
    let size = targets.len();
    for (header, range) in pieces(bundle) {
        let data = &bundle[range];
        let append = |header: &Header, data: &[u8], to: &mut Vec<u8>| {
            header.append_to(to);
            to.extend_from_slice(data);
        };
        match &header.placement {
            Placement::Replicated | Placement::Unique => {
                targets.iter_mut().for_each(|target| append(&header, data, &mut target.common));
            }
            Placement::Owned(key) => append(&header, data, &mut targets[key.owner(size)].own),
            &Placement::Local { rank, size: savers } => {
                // A tensor that no rank loads is kept too, because the job may grow before its next commit.
                append(&header, data, &mut targets[rank % size].own);
                let duplicate = Header { placement: Placement::Duplicate, ..header };
                for target in targets.iter_mut().skip(rank + savers).step_by(savers) {
                    append(&duplicate, data, &mut target.own);
                }
            }
            Placement::Duplicate => {}
            &Placement::Share { weights, ref own } => {
                let first = header.placement.bytes(header.bytes).start;
                for (rank, target) in targets.iter_mut().enumerate() {
                    let wanted = row_share(weights, rank, size);
                    let part = match overlap(own, &wanted) {
                        part if !part.is_empty() => part,
                        // A rank whose share is empty still needs the tensor's type and shape. It gets
                        // them from the piece that has the first weight.
                        _ if wanted.is_empty() && own.contains(&0) => 0..0,
                        _ => continue,
                    };
                    let placement = Placement::Share { weights, own: part };
                    let bytes = placement.bytes(header.bytes);
                    let data = &data[bytes.start - first..bytes.end - first];
                    append(&Header { placement, ..header.clone() }, data, &mut target.own);
                }
            }
        }
    }
}

/// Returns the tensors of these bundles by their names, without a copy of their bytes.
pub(super) fn tensors(bundles: [&Arc<Vec<u8>>; 2]) -> BTreeMap<String, Tensor> {
    let mut tensors = BTreeMap::new();
    for bundle in bundles {
        for (Header { name, dtype, shape, bytes, placement }, range) in pieces(bundle) {
            let key = if let Placement::Owned(key) = placement { Some(key) } else { None };
            let tensor =
                Tensor { dtype: stored_type(dtype), shape, bytes, slices: Vec::new(), key };
            let location = Location::Memory { bundle: bundle.clone(), offset: range.start };
            tensors
                .entry(name)
                .or_insert(tensor)
                .add(Slice { range: placement.bytes(bytes), location });
        }
    }
    tensors
}

/// Checks a bundle that has come from another rank. The other functions take only valid bundles.
pub(super) fn check(bundle: &[u8]) -> Result<()> {
    if pieces(bundle).last().map_or(0, |(_, range)| range.end) == bundle.len() {
        return Ok(());
    }
    Err(error!(
        Checkpoint,
        "another rank has sent a commit that cannot be read. Do all ranks run one version?"
    ))
}

/// Iterates over the header of each piece, with the place of the piece's bytes in the bundle. It ends
/// before a piece that is not valid.
fn pieces(bundle: &[u8]) -> impl Iterator<Item = (Header, Range<usize>)> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let parsed = postcard::take_from_bytes::<Header>(&bundle[end..]).ok();
        let (header, rest) = parsed.filter(|(header, _)| header.placement.is_valid())?;
        let data = rest.get(..header.placement.bytes(header.bytes).len())?;
        let start = bundle.len() - rest.len();
        end = start + data.len();
        Some((header, start..end))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::training::checkpoint::Key;

    #[test]
    fn a_bundle_that_passes_the_check_causes_no_panic() {
        let mut rng = fastrand::Rng::with_seed(0);
        let mut passed = 0;
        for _ in 0..20_000 {
            let [a, b, c, bytes] =
                [(); 4].map(|()| [rng.usize(..6), usize::MAX >> rng.u8(..64)][rng.usize(..4) / 3]);
            let placements = [
                Placement::Owned(Key::Position { position: a, total: b }),
                Placement::Local { rank: a, size: b },
                Placement::Share { weights: a, own: b..c },
            ];
            let placement = rng.choice(placements).unwrap();
            let mut bundle = Vec::new();
            Header { name: "x".into(), dtype: DType::U8, shape: vec![bytes], bytes, placement }
                .append_to(&mut bundle);
            bundle.resize(bundle.len() + rng.usize(..8) - 2, 0);
            if check(&bundle).is_ok() {
                passed += 1;
                divide(&bundle, &mut [(); 3].map(|()| Bundles::default()));
                assert!(tensors([&Arc::new(bundle), &Arc::default()]).contains_key("x"));
            }
        }
        assert!((100..10_000).contains(&passed), "{passed}");
    }
}
