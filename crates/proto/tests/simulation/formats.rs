//! Sets of ranks and frames, against simple models and random bytes.

use std::collections::BTreeSet;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use ringfuse_proto::{Decoder, Encoder, RankSet, frame};

use crate::wire_checks as checks;

proptest! {
    #[test]
    fn rank_sets_behave_as_sets(a in vec(0..40_usize, 0..40), b in vec(0..40_usize, 0..40)) {
        let [x, y] = [&a, &b].map(|ranks| ranks.iter().copied().collect::<RankSet>());
        let [a, b] = [a, b].map(BTreeSet::from_iter);
        prop_assert!(x.iter().eq(a.iter().copied()));
        prop_assert_eq!(x.difference(&y), a.difference(&b).copied().collect());
        prop_assert_eq!(x.intersection(&y), a.intersection(&b).copied().collect());
        prop_assert_eq!((x.len(), x.intersects(&y)), (a.len(), !a.is_disjoint(&b)));
        let mut union = x.clone();
        union.add(&y);
        prop_assert_eq!(union, a.union(&b).copied().collect());
        prop_assert_eq!(x.includes(&y), a.is_superset(&b));
        for rank in 0..41 {
            prop_assert_eq!((x.contains(rank), x.position(rank)), (a.contains(&rank), a.range(..rank).count()));
        }
    }

    #[test]
    fn damaged_frames_are_errors_or_messages(seed: u64, damage in vec((any::<Index>(), any::<u8>()), 0..4), piece: u8) {
        let (mut encoder, mut stream) = (Encoder::default(), vec![piece]);
        let messages = [super::seeded::messages, super::plans::messages][seed as usize % 2](seed);
        messages.iter().for_each(|message| encoder.encode(message.clone(), &mut stream));
        damage.iter().for_each(|(at, byte)| *at.get_mut(&mut stream) = *byte);
        let decoded = checks::decoder(&stream);
        prop_assert!(!damage.is_empty() || decoded == messages);
    }
}

#[test]
fn rank_sets_print_as_runs() {
    let show = |ranks: &[usize]| ranks.iter().copied().collect::<RankSet>().to_string();
    assert_eq!([show(&[3]), show(&[7, 4, 6, 5, 0])], ["rank 3", "ranks 0, 4-7"]);
    assert!(show(&(0..100).step_by(2).collect::<Vec<_>>()).ends_with("28, 30 and 34 more"));
}

#[test]
fn a_frame_is_taken_only_when_all_of_it_has_arrived() {
    let stream = [&frame::encode(&"ab").unwrap()[..], &frame::HEARTBEAT].concat();
    assert_eq!(stream, [3, 0, 0, 0, 2, b'a', b'b', 0, 0, 0, 0]);
    for length in 0..7 {
        let mut start = &stream[..length];
        assert_eq!(frame::take_body(&mut start, 3), Ok(None));
        assert_eq!(start.len(), length);
    }
    let mut rest = &stream[..];
    assert!(frame::take_body(&mut rest, 2).is_err());
    assert_eq!(frame::take_body(&mut rest, 3), Ok(Some(&stream[4..7])));
    assert_eq!(frame::take_body(&mut rest, 3), Ok(Some(&[][..])));
    assert!(rest.is_empty());
}

#[test]
fn an_absurd_length_is_refused_before_anything_is_read() {
    assert!(Decoder::default().decode(&mut &[0xff; 4][..]).unwrap_err().contains("over the limit"));
}
