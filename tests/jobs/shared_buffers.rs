//! Buffers that the ranks of a host map. `processes::shared` has those tests that need processes.

use ringfuse::erased::{self, Call, DType, Kind, Location, RawTensor};
use ringfuse::{Compression, Config, ErrorKind, ReduceOp, ReduceOptions, Shaped, f16};
use support::assert_mentions;

use crate::{job, on_each_transport};

#[test]
fn results_have_the_bits_of_ordinary_buffers_whoever_gives_which() {
    let options = [
        ReduceOptions::new(ReduceOp::Sum),
        ReduceOptions::new(ReduceOp::Average).postscale(0.3),
        ReduceOptions::new(ReduceOp::Max).prescale(-2.0),
        ReduceOptions::new(ReduceOp::Sum).compression(Compression::Bf16),
    ];
    for ranks in [1, 2, 5] {
        on_each_transport(ranks, move |comm| {
            let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
            for (len, options) in [0, 1, 33, 4099, 300_001]
                .into_iter()
                .flat_map(|len| options.map(|options| (len, options)))
            {
                let values: Vec<f32> =
                    (0..len).map(|_| rng.f32() * 10_f32.powi(rng.i32(0..8))).collect();
                let mut shared = comm.shared_buffer(len)?;
                shared.copy_from_slice(&values);
                let shared = comm.allreduce_async("all", shared, options);
                let expected = comm.allreduce_async("none", values.clone(), options).wait()?;
                let mut shared = shared.wait()?;
                assert!(shared[..] == expected);

                shared.copy_from_slice(&values);
                match comm.rank() {
                    1 => comm.allreduce("some", &mut shared[..], options)?,
                    _ => comm.allreduce("some", &mut shared, options)?,
                }
                assert!(shared[..] == expected);
            }
            Ok(())
        });
    }
}

#[test]
fn the_other_collectives_read_them_directly_and_a_fallback_is_counted() {
    job(Config::new(), 4, |comm| {
        let rank = comm.rank();
        // Rank 1 has joined, and in the last step rank 3 gives an ordinary buffer.
        for (step, rows) in [0, 1, 7, 90_001, 7].into_iter().enumerate().filter(|_| rank != 1) {
            let values =
                |rank: usize, rows: usize| (0..rows * 2).map(move |it| (it % 97 * rank) as f32);
            let mut buffers = [rows + rank, rows].map(|rows| {
                let mut buffer = comm.shared_buffer(rows * 2).unwrap();
                buffer.iter_mut().zip(values(rank, rows)).for_each(|(to, value)| *to = value);
                Shaped::new(buffer, [rows, 2])
            });
            let (before, is_ordinary) = (comm.stats(), step == 4 && rank == 3);
            let expected = [0, 2, 3].into_iter().flat_map(|rank| values(rank, rows + rank));
            let gathered = match is_ordinary {
                true => comm.grouped_allgather(
                    "x",
                    &buffers.each_ref().map(|it| Shaped::new(it.to_vec(), it.shape())),
                )?,
                false => comm.grouped_allgather("x", &buffers)?,
            };
            assert!(gathered[0].iter().copied().eq(expected));

            let ordinary = Shaped::new(buffers[1].to_vec(), [rows, 2]);
            let expected = comm.reducescatter("x", &ordinary, ReduceOp::Average)?;
            assert_eq!(comm.reducescatter("x", &buffers[1], ReduceOp::Average)?, expected);
            comm.broadcast("x", &mut buffers[1], 2)?;
            assert!(buffers[1].iter().copied().eq(values(2, rows)));
            assert_eq!(comm.stats().since(&before).fallbacks(), u64::from(step == 4 && rank != 3));
        }
        comm.join().map(drop)
    });
}

#[test]
fn a_buffer_that_peers_only_read_keeps_its_values_when_the_job_fails() {
    let rank = |comm: ringfuse::Communicator| {
        if comm.rank() == 1 {
            comm.barrier()?;
            comm.abort("on purpose");
            return Ok(());
        }
        let mut buffer = comm.shared_buffer(5000)?;
        buffer.fill(7_i32);
        let pending = comm.allgather_async("x", buffer);
        let _ = comm.barrier();
        let (error, mut buffer) = pending.wait_or_recover().unwrap_err();
        assert_eq!((error.kind(), &buffer[..]), (ErrorKind::PeerLost, &[7; 5000][..]));
        buffer.fill(8);
        Ok::<_, ringfuse::Error>(())
    };
    let error = support::within_deadline(move || ringfuse::launch(2, rank)).unwrap_err();
    assert_mentions(error, &["on purpose"]);
}

#[test]
fn groups_sets_joins_and_other_operations_take_them() {
    job(Config::new(), 3, |comm| {
        let rank = comm.rank();
        let filled = |len| {
            let mut buffer = comm.shared_buffer(len)?;
            buffer.fill(f16::from_f32(rank as f32 + 1.0));
            Ok::<_, ringfuse::Error>(Shaped::new(buffer, [len / 2, 2]))
        };
        assert_eq!(
            comm.allgather("x", &filled(2)?)?.as_slice(),
            [1.0, 1.0, 2.0, 2.0, 3.0, 3.0].map(f16::from_f32)
        );
        if rank > 0 {
            let pair = comm.process_set([1, 2])?;
            for comm in [&comm, &pair] {
                let mut group = [filled(70_000)?, filled(0)?, filled(6)?];
                comm.grouped_allreduce("x", &mut group, ReduceOp::Product)?;
                assert!(
                    group
                        .iter()
                        .flat_map(|buffer| &buffer.get_ref()[..])
                        .all(|x| x.to_f32() == 6.0)
                );
            }
        }
        comm.join().map(drop)
    });
}

#[test]
fn freed_memory_comes_back_as_zeros_and_too_much_is_refused() {
    job(Config::new(), 2, |comm| {
        let (mut rng, mut live) = (fastrand::Rng::with_seed(1), Vec::new());
        for mark in 1..200_u8 {
            let mut buffer = comm.shared_buffer::<u8>(rng.usize(..50_000))?;
            assert!(buffer.iter().all(|&byte| byte == 0));
            buffer.fill(mark);
            live.push((mark, comm.allreduce_async("x", buffer, ReduceOp::Max).wait()?));
            live.retain(|_| rng.u8(..4) > 0);
            assert!(live.iter().all(|(mark, buffer)| buffer.iter().all(|byte| byte == mark)));
        }
        let error = comm.shared_buffer::<f64>(usize::MAX / 2).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidArgument);
        assert_mentions(error, &["shared buffer", "more memory than this host has"]);
        comm.barrier()
    });
}

#[test]
fn a_mismatch_leaves_the_buffer_as_it_was() {
    job(Config::new(), 2, |comm| {
        let mut buffer = comm.shared_buffer(10 + comm.rank())?;
        buffer.fill(7_i32);
        assert_eq!(
            comm.allreduce("x", &mut buffer, ReduceOp::Sum).unwrap_err().kind(),
            ErrorKind::Mismatch
        );
        assert!(buffer.iter().all(|&value| value == 7));
        Ok(())
    });
}

#[test]
#[allow(unsafe_code)]
fn a_failure_on_part_of_a_buffer_leaves_the_rest_as_it_was() {
    const LEN: usize = 50_000;
    let rank = |comm: ringfuse::Communicator| {
        let block = erased::shared_block(&comm, LEN)?;
        let start = block.start().as_ptr();
        // SAFETY: the block has so many bytes. The call has its part only until the wait has returned.
        let (pending, whole) = unsafe {
            start.write_bytes(7, LEN);
            let location = Location::Shared(block.clone());
            let part = RawTensor::new(DType::U8, &[10_000], start.add(5000), location, true);
            let call = Call::new(["x", "y"][comm.rank()], Kind::Allreduce(ReduceOp::Sum.into()));
            let whole = || std::slice::from_raw_parts(start, LEN);
            (erased::submit(&comm, call, [part].into(), (), false)?, whole)
        };
        if comm.barrier().is_ok() && comm.rank() == 1 {
            comm.abort("on purpose");
        }
        assert!(pending.wait().is_err());
        assert!(whole() == [7; LEN]);
        Ok::<_, ringfuse::Error>(())
    };
    let error = support::within_deadline(move || ringfuse::launch(2, rank)).unwrap_err();
    assert_mentions(error, &["on purpose"]);
}
