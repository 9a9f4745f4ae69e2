//! Looks for what commonly breaks NCCL, first in one process and then across the ranks of a job.

use std::collections::BTreeMap;

use proto::RankSet;
use serde::{Deserialize, Serialize};

use crate::Communicator;
use crate::cli::error::Result;
use crate::config::{Environment, Settings};

/// What one process finds. It is empty if there is no GPU.
#[derive(Default, Serialize, Deserialize)]
pub struct Findings {
    /// The UUID of each GPU that the process sees.
    cards: Vec<[u8; 16]>,
    nccl_version: Option<String>,
    /// Each says what is wrong, and the remedy.
    problems: Vec<String>,
}

/// Also returns the lines that describe CUDA and NCCL.
#[cfg(not(feature = "cuda"))]
pub fn examine(_: &Settings, _: &Environment) -> (Findings, Vec<(&'static str, String)>) {
    let line = ("CUDA and NCCL", "none: this build lacks the `cuda` feature".to_owned());
    (Findings::default(), vec![line])
}

/// Also returns the lines that describe CUDA and NCCL.
#[cfg(feature = "cuda")]
pub fn examine(
    settings: &Settings,
    environment: &Environment,
) -> (Findings, Vec<(&'static str, String)>) {
    use crate::cuda::{STUB_DRIVER, card_ids, known_fault, open_nccl};

    let cards = card_ids();
    let nccl = open_nccl(settings.gpu.nccl_library.as_deref());
    let version = nccl.map(|nccl| nccl.version());
    let lines = [
        ("CUDA", cards.clone().map(|cards| format!("{} GPUs", cards.len()))),
        ("NCCL", version.clone().map(|it| it.to_string())),
    ];
    let lines =
        lines.map(|(topic, found)| (topic, found.unwrap_or_else(|why| format!("none: {why}"))));
    let findings = match (cards, version) {
        (Err(why), _) if why == STUB_DRIVER => {
            Findings { problems: vec![why], ..Findings::default() }
        }
        (Err(_), _) => Findings::default(),
        (Ok(cards), Err(why)) => Findings { cards, nccl_version: None, problems: vec![why] },
        (Ok(cards), Ok(version)) => {
            let fault = known_fault(version, environment).map(|fault| fault.text);
            let problems = fault.into_iter().chain(small_dev_shm()).collect();
            Findings { cards, nccl_version: Some(version.to_string()), problems }
        }
    };
    (findings, lines.into())
}

/// NCCL's guide advises 1 GiB, and Docker gives 64 MiB by default.
#[cfg(feature = "cuda")]
fn small_dev_shm() -> Option<String> {
    let mebibytes =
        rustix::fs::statvfs("/dev/shm").map_or(0, |it| (it.f_bavail * it.f_frsize) >> 20);
    (mebibytes < 1000).then(|| {
        format!(
            "/dev/shm has only {mebibytes} MiB free, and NCCL fails if it runs out. Give Docker \
             --shm-size=1g, or mount an emptyDir of the medium Memory there in Kubernetes"
        )
    })
}

/// The problems of all ranks, and those that lie in how the ranks differ. Every rank must call this.
pub fn problems_of_job(comm: &Communicator, mut own: Findings) -> Result<Vec<String>> {
    // A program usually takes the GPU with the number of its local rank.
    let card = own.cards.iter().cycle().nth(comm.local_rank());
    own.cards = card.into_iter().copied().collect();
    let all = comm.allgather("gpus", &serde_json::to_vec(&own)?)?;
    let all = serde_json::Deserializer::from_slice(all.as_slice()).into_iter();
    let all: Vec<Findings> = all.collect::<Result<_, _>>()?;

    let problems =
        ranks_by(&all, |it| &it.problems).map(|(text, ranks)| format!("{ranks}: {text}"));
    let mut problems: Vec<_> = problems.collect();
    for (_, ranks) in ranks_by(&all, |it| &it.cards).filter(|(_, ranks)| ranks.len() > 1) {
        problems.push(format!(
            "{ranks} would share a GPU if each took the one of its local rank, and NCCL refuses that. \
             Start at most one rank for each GPU, or check CUDA_VISIBLE_DEVICES"
        ));
    }
    let versions = ranks_by(&all, |it| it.nccl_version.as_slice());
    let versions: Vec<_> =
        versions.map(|(version, ranks)| format!("NCCL {version} on {ranks}")).collect();
    if versions.len() > 1 {
        problems.push(format!(
            "there is {}, but all ranks need the same release. Set RINGFUSE_NCCL_LIBRARY to choose one",
            versions.join(" and ")
        ));
    }
    Ok(problems)
}

/// Each value that some rank has, with all the ranks that have it.
fn ranks_by<'a, T: Ord + 'a>(
    all: &'a [Findings],
    values: fn(&Findings) -> &[T],
) -> impl Iterator<Item = (&'a T, RankSet)> {
    let mut ranks = BTreeMap::<_, Vec<_>>::new();
    for (rank, findings) in all.iter().enumerate() {
        values(findings).iter().for_each(|value| ranks.entry(value).or_default().push(rank));
    }
    ranks.into_iter().map(|(value, ranks)| (value, ranks.into_iter().collect()))
}
