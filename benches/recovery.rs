//! Measures how long an elastic job takes to recover: the time from the kill of one of 4 ranks until
//! the others have finished their next allreduce. That includes syncing a state of 4 MB. The ranks are
//! killed one after another. The benchmark fails if any recovery takes 1 s or more.
//!
//!     cargo bench --bench recovery

use std::process::Command;
use std::time::{Duration, SystemTime};

use ringfuse::ReduceOp;
use rustix::process::{Signal, getpid, kill_process};

const RANKS: usize = 4;
const KILLS: usize = 40;

#[derive(serde::Serialize, serde::Deserialize)]
struct State {
    weights: Vec<f32>,
    killed_at: Option<Duration>,
    delays: Vec<Duration>,
}

/// The time at which the last rank gets here. A state must be the same on all ranks.
fn common_time(comm: &ringfuse::Communicator) -> ringfuse::Result<Duration> {
    let mut nanos = [SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64];
    comm.allreduce("time", &mut nanos, ReduceOp::Max)?;
    Ok(Duration::from_nanos(nanos[0]))
}

fn main() -> Result<(), Box<dyn std::error::Error + Send + Sync>> {
    if std::env::var_os("RINGFUSE_MIN_RANKS").is_none() {
        let options = format!("run -n {RANKS} --min-ranks 2 --max-restarts {KILLS} --no-tags");
        let mut job = Command::new(env!("CARGO_BIN_EXE_ringfuse"));
        let output = job.args(options.split(' ')).arg(std::env::current_exe()?).output()?;
        print!("{}", String::from_utf8_lossy(&output.stdout));
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        return Ok(());
    }
    let job = ringfuse::elastic::init()?;
    let mut state = State { weights: vec![0.0; 1 << 20], killed_at: None, delays: Vec::new() };
    job.run(&mut state, |attempt, state| {
        let comm = attempt.communicator();
        loop {
            comm.allreduce("weights", &mut state.weights, ReduceOp::Average)?;
            if let Some(killed) = state.killed_at.take() {
                state.delays.push(common_time(comm)? - killed);
            }
            if comm.size() < RANKS {
                attempt.commit(state)?;
            } else if state.delays.len() == KILLS {
                return Ok(());
            } else {
                // The time must be committed before the kill, so each delay also includes one commit.
                state.killed_at = Some(common_time(comm)?);
                attempt.commit(state)?;
                if comm.rank() == state.delays.len() % RANKS {
                    kill_process(getpid(), Signal::KILL)?;
                }
                comm.barrier()?;
            }
        }
    })?;
    if job.communicator().rank() == 0 {
        state.delays.sort();
        let (median, slowest) = (state.delays[KILLS / 2], state.delays[KILLS - 1]);
        println!("{KILLS} kills: median {median:.1?}, slowest {slowest:.1?}");
        assert!(slowest < Duration::from_secs(1));
    }
    Ok(())
}
