//! The entry for fronts whose tensors have no Rust type.
#![allow(unsafe_code)]

use ringfuse::erased::{self, Call, DType, Kind, Location, Output, RawTensor};
use ringfuse::{Communicator, Config, ErrorKind, ReduceOp, Result, f16};
use support::assert_mentions;

use crate::{job, on_each_transport};

const SUM: Kind = Kind::Allreduce(ringfuse::ReduceOptions::new(ReduceOp::Sum));

/// The caller must leave the elements alone until [`run`] has returned.
fn raw<T>(dtype: DType, start: *mut T, len: usize, is_writable: bool) -> RawTensor<'static> {
    // SAFETY: each test gives elements of its own, of this type and at least this number.
    unsafe { RawTensor::new(dtype, &[len], start.cast(), Location::Host, is_writable) }
}

fn run(comm: &Communicator, kind: Kind, tensors: Vec<RawTensor<'static>>) -> Result<Vec<Output>> {
    erased::submit(comm, Call::new("x", kind), tensors.into(), (), true)?.wait()
}

#[test]
fn a_group_may_mix_element_types_and_tensors_with_and_without_an_output() {
    on_each_transport(3, |comm| {
        let (mut bytes, mut halves, mut longs) = ([100_u8; 3], [f16::ONE; 5000], [-7_i64; 41]);
        let mut sums = [0_i64; 41];
        let output = raw(DType::I64, &raw mut sums, 41, true);
        let tensors = vec![
            raw(DType::U8, &raw mut bytes, 3, true),
            raw(DType::I64, &raw mut longs, 41, false).with_output(output),
            raw(DType::F64, std::ptr::null_mut::<f64>(), 0, true),
            raw(DType::F16, &raw mut halves, 5000, true),
        ];
        assert!(run(&comm, SUM, tensors)?.is_empty());
        assert_eq!((bytes, longs, sums), ([44; 3], [-7; 41], [-21; 41]));
        assert_eq!(halves, [f16::from_f32(3.0); 5000]);

        let output = raw(DType::I64, &raw mut sums, 41, true);
        let tensors = vec![
            raw(DType::U8, &raw mut bytes, comm.rank(), false),
            raw(DType::I64, &raw mut longs, 2, false).with_output(output),
        ];
        let mut outputs = run(&comm, Kind::Allgather, tensors)?;
        assert_eq!(outputs[0].storage.as_mut().unwrap().bytes_mut(), [44; 3]);
        assert_eq!((&outputs[0].counts[..], &outputs[1].shape[..]), (&[0, 1, 2][..], &[6][..]));
        assert!(outputs[1].storage.is_none());
        assert_eq!(sums[..7], [-7, -7, -7, -7, -7, -7, -21]);
        Ok(())
    });
}

#[test]
fn only_the_root_needs_the_whole_tensor_and_only_results_need_writable_memory() {
    on_each_transport(3, |comm| {
        let (rank, mut whole) = (comm.rank(), [0_u64; 3]);
        let mut own = rank as u64 + 1;
        let (one, all) = (&raw mut own, &raw mut whole);
        let one = |is_writable| raw(DType::U64, one, 1, is_writable);
        let all = |is_writable| raw(DType::U64, all, 3, is_writable);
        let reduce = Kind::Reduce { options: ReduceOp::Sum.into(), root: 1 };
        run(&comm, reduce, vec![one(rank == 1)])?;
        let tensor = if rank == 2 { one(false).with_output(all(true)) } else { one(false) };
        assert_eq!(
            run(&comm, Kind::Gather { root: 2 }, vec![tensor])?.len(),
            usize::from(rank == 2)
        );
        run(&comm, SUM, vec![one(true)])?;
        let tensor = if rank == 2 { one(true).with_input(all(false)) } else { one(true) };
        run(&comm, Kind::Scatter { root: 2 }, vec![tensor])?;

        let (send, from) = (Kind::Send { to: (rank + 1) % 3, tag: 4 }, (rank + 2) % 3);
        erased::refuse(&comm, Call::new("", send), "no memory")?;
        run(&comm, send, vec![one(false)])?;
        let receive = || run(&comm, Kind::Receive { from: None, tag: 4 }, vec![one(true)]);
        assert_mentions(receive().err().unwrap(), &["send with tag 4: no memory"]);
        assert_eq!(receive()?[0].source, Some(from));
        assert_eq!(own, [1, 6, 3][from]);
        Ok(())
    });
}

#[test]
fn a_mismatch_names_the_tensor_whose_type_differs() {
    job(Config::new(), 2, |comm| {
        let (mut first, mut second) = (0_u8, 0_u32);
        let dtype = [DType::F32, DType::I32][comm.rank()];
        let tensors =
            vec![raw(DType::U8, &raw mut first, 1, true), raw(dtype, &raw mut second, 1, true)];
        let error = run(&comm, SUM, tensors).err().unwrap();
        assert_mentions(
            error,
            &["rank 0 sent f32[1] as tensor 1 but rank 1 sent i32[1] as tensor 1"],
        );
        Ok(())
    });
}

#[test]
fn the_input_of_an_allgather_may_lie_anywhere_within_its_output() {
    on_each_transport(3, |comm| {
        const LEN: usize = 40_000;
        let expected: Vec<i32> = (0..3 * LEN as i32).collect();
        for first in [comm.rank() * LEN, 0, 5, 2 * LEN] {
            let mut values = vec![-1; 3 * LEN];
            values[first..][..LEN].copy_from_slice(&expected[comm.rank() * LEN..][..LEN]);
            let start = values.as_mut_ptr();
            let input = raw(DType::I32, start.wrapping_add(first), LEN, false);
            run(
                &comm,
                Kind::Allgather,
                vec![input.with_output(raw(DType::I32, start, 3 * LEN, true))],
            )?;
            assert!(values == expected);
        }
        Ok(())
    });
}

#[test]
fn memory_that_the_call_could_not_safely_write_is_refused_on_all_ranks() {
    job(Config::new(), 2, |comm| {
        let mut values = [1_i32; 8];
        let start = values.as_mut_ptr();
        let part =
            |first, len, is_writable| raw(DType::I32, start.wrapping_add(first), len, is_writable);
        let into = |output| vec![part(0, 4, false).with_output(output)];
        let cases = [
            (SUM, vec![part(0, 4, true), part(3, 4, true)], "tensor 1 overlaps"),
            (SUM, into(part(2, 4, true)), "tensor 0 overlaps"),
            (SUM, vec![part(0, 4, false)], "read-only"),
            (Kind::Allgather, into(part(4, 4, false)), "read-only"),
            (SUM, into(raw(DType::F32, start.wrapping_add(4), 4, true)), "the output is f32"),
            (Kind::Broadcast { root: 0 }, into(part(4, 4, true)), "takes no output"),
            (Kind::Alltoall, Vec::new(), "takes 1 tensor, not 0"),
        ];
        for (kind, tensors, message) in cases {
            let tensors = if comm.rank() == 0 { tensors } else { vec![part(0, 4, true)] };
            let error = run(&comm, kind, tensors).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_mentions(error, &[message]);
        }
        assert_eq!(values, [1; 8]);
        Ok(())
    });
}

#[test]
fn replacing_the_overlapping_tensors_leaves_no_written_memory_shared() {
    let mut memory = [0_u8; 40];
    let start = memory.as_mut_ptr();
    for seed in 0..2000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let parts: Vec<_> =
            (0..rng.usize(..6)).map(|_| (rng.usize(..30), rng.usize(..10), rng.bool())).collect();
        let tensor = |&(first, len, is_writable): &_| {
            raw(DType::U8, start.wrapping_add(first), len, is_writable)
        };
        let replaced = erased::overlapping(&parts.iter().map(tensor).collect::<Vec<_>>());
        let conflict = |a: usize, b: usize| {
            let [(a0, a_len, a_writes), (b0, b_len, b_writes)] = [parts[a], parts[b]];
            a != b && (a_writes || b_writes) && a0.max(b0) < (a0 + a_len).min(b0 + b_len)
        };
        for index in 0..parts.len() {
            let mut kept = (0..parts.len()).filter(|other| !replaced.contains(other));
            assert_eq!(
                kept.any(|other| conflict(index, other)),
                replaced.contains(&index),
                "{parts:?}"
            );
        }
    }
}
