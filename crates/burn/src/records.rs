//! Looks into the records of burn's checkpointers, and adds the outer state of local SGD to them.
//!
//! That state goes into the optimizer's record, as that of a parameter which the model lacks. So it is
//! stored and removed together with the rest, by any checkpointer, and burn ignores it when it loads.
//!
//! burn's checkpointers take only a whole `Learner`, which hides its optimizer and its scheduler. So they
//! are given a *stand-in*, whose optimizer and scheduler do nothing but hold records.

use std::sync::mpsc::{Sender, channel};

use burn::lr_scheduler::module_lr_scheduler::ModuleLrScheduler;
use burn::lr_scheduler::{LrScheduler, LrSchedulerRecord};
use burn::module::ParamGroup;
use burn::optim::{Optimizer, OptimizerRecord, RecordState, StateSink, StateSource};
use burn::tensor::{Bytes, DType, Device, Tensor, TensorData};
use burn::train::checkpoint::{
    AsyncCheckpointer, Checkpoint, Checkpointer, CheckpointerError, KeepLastNCheckpoints,
};
use burn::train::metric::store::EventStoreClient;
use burn::train::{Learner, LearnerModel, LearningCheckpointer};
use burn_pack::{Reader, Scalar, Writer};
use ringfuse::training::front::{self, OuterState};
use ringfuse::{Communicator, ErrorKind, Result};

use crate::parameters::Parameter;
use crate::state::{self, Named, RANK};
use crate::tensors::from_burn;

/// The id under which the outer state is stored. A parameter's id is a random 64-bit number.
const ID: u64 = 0;
/// Its fields, which all hold bytes. The saver is a text that names the rank and the size of its job.
const FIELDS: [&str; 3] = ["ringfuse_saver", "ringfuse_momentum", "ringfuse_residual"];
/// The field in which a stand-in is given the real optimizer's whole record.
const INNER: &str = "ringfuse_inner";

/// Returns a stand-in that has the records of `learner`, with `outer` added.
pub fn with_outer_state<M: LearnerModel>(
    comm: &Communicator,
    learner: &Learner<M>,
    outer: OuterState,
    store: &EventStoreClient,
) -> Result<Learner<M>> {
    let (inner, schedule) = records(learner, store);
    let inner = inner.into_bytes().map_err(from_burn)?.to_vec();
    let reader = Reader::from_bytes(Bytes::from_bytes_vec(inner.clone())).map_err(from_burn)?;
    let values = [saver(comm), outer.momentum, outer.residual];
    let tensors = FIELDS.into_iter().zip(values).chain([(INNER, inner)]).map(|(field, bytes)| {
        let (name, shape) = (format!("{ID}.{field}"), [bytes.len()]);
        burn_pack::Tensor::new(name, DType::U8, shape, Some(ID), Bytes::from_bytes_vec(bytes))
    });
    // A parameter's path, by which burn finds its group, is kept only if the parameter has a state.
    let mut writer = Writer::new(tensors.collect());
    for (name, rank) in reader.scalars().iter().filter(|(name, _)| name.ends_with(RANK)) {
        writer = writer.with_scalar(name, *rank);
    }
    let writer = reader.metadata().iter().fold(writer, |it, (id, path)| it.with_metadata(id, path));
    let record = OptimizerRecord::from_bytes(writer.into_bytes().map_err(from_burn)?);

    // The fields of a scheduler's record start with the index of their group.
    let fields = Reader::from_bytes(schedule.clone().into_bytes().map_err(from_burn)?);
    let group = |name: &String| name.split_once('.')?.0.parse().ok();
    let last_group = fields.map_err(from_burn)?.scalars().keys().filter_map(group).max();
    let scheduler = (0..last_group.unwrap_or(0_usize))
        .fold(ModuleLrScheduler::from(HeldSchedule::default()), |scheduler, _| {
            scheduler.with_group(ParamGroup::all(), HeldSchedule::default())
        });
    let mut stand_in = Learner::new(learner.model(), HoldingOptimizer.into(), scheduler);
    stand_in.load_optim(record.map_err(from_burn)?);
    stand_in.load_scheduler(schedule);
    Ok(stand_in)
}

/// Reads the outer state that was saved in `epoch`. It is empty if the checkpoint has none.
pub fn outer_state<M: LearnerModel>(
    comm: &Communicator,
    checkpointer: &LearningCheckpointer<M>,
    model: M,
    epoch: usize,
    store: &EventStoreClient,
) -> Result<OuterState> {
    let stand_in = Learner::new(model, HoldingOptimizer.into(), HeldSchedule::default());
    let (record, _) = records(&checkpointer.load_checkpoint(stand_in, epoch), store);
    let mut fields = state::from_record(record)?.remove(&ID.into()).unwrap_or_default();
    let [saved_by, momentum, residual] =
        FIELDS.map(|field| fields.remove(field).map_or(Vec::new(), |it| it.as_bytes().to_vec()));
    let (saved_by, own) = (String::from_utf8_lossy(&saved_by), saver(comm));
    let is_same_size = saved_by.ends_with(&format!(" of {}", comm.size()));
    let remedy = match saved_by.as_bytes() != own {
        true if is_same_size => "Give each rank a directory of its own",
        true if !residual.is_empty() => "Under outer_8_bit, resume on the same number of ranks",
        _ => return Ok(OuterState { momentum, residual }),
    };
    let rank = comm.rank();
    let message = format!("rank {rank} has the checkpoint that {saved_by} has saved. {remedy}");
    Err(front::error(ErrorKind::Checkpoint, &message))
}

/// Fails if `learner` has loaded an optimizer state for other parameters than its own, which burn would
/// ignore. Each rank has its own ids, so that happens if several ranks have saved to one directory.
pub fn check_ids<M: LearnerModel>(
    learner: &Learner<M>,
    parameters: &[Parameter],
    store: &EventStoreClient,
) -> Result<()> {
    let states = state::from_record(records(learner, store).0)?;
    if states.is_empty() || parameters.iter().any(|parameter| states.contains_key(&parameter.id)) {
        return Ok(());
    }
    let message = "the model and the optimizer in the checkpoint are those of different ranks or runs. \
                   Give each rank a directory of its own";
    Err(front::error(ErrorKind::Checkpoint, message))
}

fn saver(comm: &Communicator) -> Vec<u8> {
    format!("rank {} of {}", comm.rank(), comm.size()).into_bytes()
}

/// Returns what `learner` would give to the checkpointers of its optimizer and its scheduler.
fn records<M: LearnerModel>(
    learner: &Learner<M>,
    store: &EventStoreClient,
) -> (OptimizerRecord, LrSchedulerRecord) {
    let ((optimizer, optimizer_record), (scheduler, scheduler_record)) = (channel(), channel());
    let mut checkpointer = LearningCheckpointer::new(
        AsyncCheckpointer::new(Forward(channel().0)),
        AsyncCheckpointer::new(Forward(optimizer)),
        AsyncCheckpointer::new(Forward(scheduler)),
        Box::new(KeepLastNCheckpoints::new(1)),
    );
    checkpointer.checkpoint(learner, 1, store);
    drop(checkpointer);
    optimizer_record.recv().ok().zip(scheduler_record.recv().ok()).expect("both have been saved")
}

/// A checkpointer that sends each record to a channel, whether or not anything receives it.
struct Forward<R>(Sender<R>);

impl<R: Checkpoint> Checkpointer<R> for Forward<R> {
    fn save(&self, _: usize, record: R) -> Result<(), CheckpointerError> {
        let _ = self.0.send(record);
        Ok(())
    }

    fn delete(&self, _: usize) -> Result<(), CheckpointerError> {
        Ok(())
    }

    fn restore(&self, _: usize) -> Result<R, CheckpointerError> {
        Err(CheckpointerError::Unknown("this checkpointer keeps nothing".into()))
    }
}

#[derive(Clone)]
struct HoldingOptimizer;

impl Optimizer for HoldingOptimizer {
    type State<const D: usize> = HeldState;

    fn step<const D: usize>(
        &self,
        _: f64,
        weights: Tensor<D>,
        _: Tensor<D>,
        state: Option<HeldState>,
    ) -> (Tensor<D>, Option<HeldState>) {
        (weights, state)
    }

    fn to_device<const D: usize>(state: HeldState, _: &Device) -> HeldState {
        state
    }
}

/// Tensors and scalars by their full names. Only the state of [`ID`] has any.
#[derive(Clone, Default)]
struct HeldState {
    tensors: Named<TensorData>,
    scalars: Named<Scalar>,
}

impl RecordState for HeldState {
    fn state_flatten(&self, _: &str, out: &mut StateSink) {
        out.tensors.extend_from_slice(&self.tensors);
        out.scalars.extend_from_slice(&self.scalars);
    }

    fn state_unflatten(prefix: &str, source: &mut StateSource, _: &Device) -> Option<Self> {
        let mut held = Self::default();
        if let Some(inner) = source.take_tensor(prefix, INNER) {
            (held.tensors, held.scalars) =
                state::unpack(inner.into_bytes()).expect("burn has just written this record");
        }
        for field in FIELDS {
            let tensor = source.take_tensor(prefix, field);
            held.tensors.extend(tensor.map(|tensor| (format!("{prefix}.{field}"), tensor)));
        }
        Some(held)
    }
}

#[derive(Clone, Default)]
struct HeldSchedule(LrSchedulerRecord);

impl LrScheduler for HeldSchedule {
    fn step(&mut self) -> f64 {
        0.0
    }

    fn to_record(&self) -> LrSchedulerRecord {
        self.0.clone()
    }

    fn load_record(&mut self, record: LrSchedulerRecord) {
        self.0 = record;
    }
}
