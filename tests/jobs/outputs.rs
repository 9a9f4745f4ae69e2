//! The forms of the collectives that write into the caller's buffer.

use std::sync::Arc;

use ringfuse::ReduceOp::{Adasum, Average, Max, Sum};
use ringfuse::{Communicator, Compression, Config, ErrorKind, ReduceOptions, Result, Shaped};
use support::assert_mentions;
use support::hosts::Hosts;

use crate::{job, job_on_hosts, on_each_transport};

/// The lengths select each algorithm of the allreduce. Rank 1 always works in place.
fn compare_with_the_forms_without_an_output(comm: Communicator) -> Result<()> {
    let scaled = ReduceOptions::new(Sum).prescale(0.5).postscale(3.0);
    let compressed = ReduceOptions::new(Average).compression(Compression::Bf16);
    let mut rng = fastrand::Rng::with_seed(comm.rank() as u64);
    for len in [0, 5, 3001, 300_007] {
        let input: Vec<f32> = (0..len).map(|_| rng.f32()).collect();
        for options in [Sum.into(), Max.into(), scaled, compressed, Adasum.into()] {
            let expected = comm.allreduce_async("x", input.clone(), options).wait()?;
            let buffers = (input.clone(), vec![f32::NAN; len]);
            let (kept, output) = match comm.rank() {
                1 => (buffers.0, comm.allreduce_async("x", input.clone(), options).wait()?),
                _ => comm.allreduce_into_async("x", buffers.0, buffers.1, options).wait()?,
            };
            assert!(kept == input && output == expected, "{len} elements, {options:?}");
        }
        let expected = comm.reducescatter("x", &input, scaled)?.into_inner();
        let mut share = vec![f32::NAN; expected.len()];
        comm.reducescatter_into("x", &input, &mut share, scaled)?;
        assert!(share == expected);

        let rows = &input[..len / (comm.rank() + 1)];
        let expected = comm.allgather("x", rows)?;
        let mut all = vec![-1.0; expected.len() + 2];
        assert_eq!(comm.allgather_into("x", rows, &mut all)?, expected.counts());
        assert!(all == [&expected[..], &[-1.0; 2]].concat());

        let mut splits = vec![len / 8; comm.size()];
        splits[comm.rank()] += len - splits.iter().sum::<usize>();
        let expected = comm.alltoall("x", &input, Some(&splits))?;
        let mut received = vec![f32::NAN; expected.len()];
        assert_eq!(
            comm.alltoall_into("x", &input, &mut received, Some(&splits))?,
            expected.counts()
        );
        assert!(received == expected[..]);
    }
    Ok(())
}

#[test]
fn results_have_the_bits_of_the_other_forms_and_inputs_are_unchanged() {
    on_each_transport(1, compare_with_the_forms_without_an_output);
    on_each_transport(3, compare_with_the_forms_without_an_output);
}

#[test]
fn results_are_the_same_across_hosts_with_several_ranks() {
    let Some(hosts) = Hosts::new(2).map(Arc::new) else { return };
    job_on_hosts(&hosts, Config::new(), vec![0, 1, 0, 1], compare_with_the_forms_without_an_output)
        .into_iter()
        .for_each(Result::unwrap);
}

#[test]
fn asynchronous_forms_give_both_buffers_back_and_joined_ranks_add_no_rows() {
    job(Config::new(), 3, |comm| {
        let rank = comm.rank();
        if rank > 0 {
            let rows = || Shaped::new(vec![rank; 6], [3, 2]);
            let share = comm.reducescatter_into_async("share", rows(), [0; 2], Sum);
            let all = comm.allgather_into_async("all", [[rank; 2]], vec![[0; 2]; 3]);
            let mixed = comm.alltoall_into_async("mixed", rows(), [0; 8], Some(&[0, 1, 2]));
            assert_eq!(share.wait()?, (rows(), [3; 2]));
            assert_eq!(all.wait()?, (([[rank; 2]], vec![[1; 2], [2; 2], [0; 2]]), vec![0, 1, 1]));
            let received =
                if rank == 1 { [1, 1, 2, 2, 0, 0, 0, 0] } else { [1, 1, 1, 1, 2, 2, 2, 2] };
            assert_eq!(mixed.wait()?, ((rows(), received), vec![0, rank, rank]));
        }
        comm.join().map(drop)
    });
}

#[test]
fn shared_buffers_serve_as_input_and_as_output() {
    job(Config::new(), 2, |comm| {
        let [mut input, mut output] = [(); 2].map(|()| comm.shared_buffer::<u32>(50_000).unwrap());
        input.fill(3);
        if comm.rank() == 0 {
            comm.allreduce_into("x", &input, &mut output, Sum)?;
        } else {
            output.fill(4);
            comm.allreduce("x", &mut output, Sum)?;
        }
        assert!(input[..] == [3; 50_000] && output[..] == [7; 50_000]);
        Ok(())
    });
}

#[test]
fn an_output_of_the_wrong_size_on_one_rank_fails_all_ranks_and_is_left_unchanged() {
    job(Config::new(), 2, |comm| {
        let fails = |right: usize, call: &dyn Fn(&mut [i32]) -> Result<()>, message: &str| {
            let mut output = vec![-1; right - comm.rank()];
            let error = call(&mut output).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidArgument);
            assert_mentions(error, &[message]);
            assert!(output.iter().all(|&value| value == -1));
        };
        let rows = Shaped::new([1; 8], [4, 2]);
        fails(
            8,
            &|to| comm.allreduce_into("x", &rows, to, Sum),
            "has 8 elements but the output has 7",
        );
        fails(
            4,
            &|to| comm.reducescatter_into("x", &rows, to, Sum),
            "4 elements but the output has 3",
        );
        fails(
            16,
            &|to| comm.allgather_into("x", &rows, to).map(drop),
            r#"allgather "x": rank 1 would receive 8 rows, but its output has room for 7"#,
        );
        fails(
            12,
            &|to| comm.alltoall_into("x", &rows, to, Some(&[1, 3])).map(drop),
            "rank 1 would receive 6 rows, but its output has room for 5",
        );
        assert_eq!(comm.allreduce_async("x", 1, Sum).wait()?, 2);
        Ok(())
    });
}
