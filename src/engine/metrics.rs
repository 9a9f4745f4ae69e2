//! Measures where one rank's time goes, for its statistics, its reports and its part of the timeline.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use proto::{Batch, Descriptor, Name, Negotiation, Rank, RankReport, Signature, Trace, Usage};

use super::flight_recorder::FlightRecorder;
use crate::telemetry::Stats;

/// What a report calls recent lasts between once and twice this time.
const RECENT: Duration = Duration::from_secs(5);
/// How many of a rank's last operations a report has.
const REPORTED: usize = 16;

/// The measurement of a decision that is being carried out.
pub(crate) struct OpenSpan {
    operations: usize,
    bytes: Option<usize>,
    is_planned: bool,
    /// The span starts at this time, or when the span before it ends if that is later.
    decided: Instant,
    trace: Option<Box<Trace>>,
}

pub(crate) struct Metrics {
    rank: Rank,
    stats: Arc<Mutex<Stats>>,
    /// The start of the job, from which the timeline counts.
    job_start: Instant,
    open_spans: usize,
    /// Only the time since then counts as waiting for another rank, since data was moving before.
    last_span_end: Instant,
    recorder: FlightRecorder,
    /// Two earlier states of the statistics. What has been added since the first counts as recent.
    earlier: [Stats; 2],
    pub is_recording: bool,
    pub open_traces: usize,
    /// Finished traces, which the event loop passes on.
    pub traces: Vec<Trace>,
}

impl Metrics {
    pub fn new(rank: Rank, stats: Arc<Mutex<Stats>>, job_start: Instant) -> Self {
        let at_start = stats.lock().clone();
        Self {
            rank,
            stats,
            job_start,
            open_spans: 0,
            last_span_end: job_start,
            recorder: FlightRecorder::default(),
            earlier: [at_start.clone(), at_start],
            is_recording: false,
            open_traces: 0,
            traces: Vec::new(),
        }
    }

    /// Starts the span of a batch, or of an operation that moves no data. `operations` gives each
    /// operation's descriptor, the time of its submission, and the rank that came last.
    pub fn open<'a>(
        &mut self,
        batch: Option<&Batch>,
        operations: impl ExactSizeIterator<Item = (&'a Arc<Descriptor>, Instant, Rank)> + Clone,
        now: Instant,
    ) -> OpenSpan {
        if self.open_spans == 0
            && let Some((descriptor, submitted, last)) = operations.clone().next()
        {
            let name = &descriptor.key.name;
            let late = (*name != Name::Join && !name.is_transfer()).then_some(last);
            self.stats.lock().add_wait(late, now - submitted.max(self.last_span_end));
        }
        let bucket = batch.and_then(|batch| batch.items.as_bucket());
        match bucket {
            Some(bucket) => self.recorder.record(&bucket.descriptor, now),
            None => operations.clone().for_each(|(it, ..)| self.recorder.record(it, now)),
        }
        let (bytes, is_planned) = (batch.map(|batch| batch.bytes), bucket.is_some());
        self.open_spans += 1;
        if self.is_recording {
            self.open_traces += 1;
        }
        let trace = self.is_recording.then(|| {
            let operations = operations.clone().map(|(descriptor, submitted, last)| Negotiation {
                descriptor: descriptor.clone(),
                submitted: self.time(submitted),
                last,
            });
            let operations = operations.collect();
            let decided = self.time(now);
            let rank = self.rank;
            Box::new(Trace { rank, bytes, is_planned, decided, started: 0, ended: 0, operations })
        });
        OpenSpan { operations: operations.len(), bytes, is_planned, decided: now, trace }
    }

    /// Ends a span. This must come before the operations get their results, so that a caller who has a
    /// result finds it in the statistics.
    pub fn close(&mut self, span: OpenSpan) {
        let OpenSpan { operations, bytes, is_planned, decided, trace } = span;
        let now = Instant::now();
        self.open_spans -= 1;
        let started = decided.max(std::mem::replace(&mut self.last_span_end, now));
        let mut stats = self.stats.lock();
        stats.set_elapsed(now - self.job_start);
        if let Some(bytes) = bytes {
            stats.add_batch(operations, bytes, now - started);
            stats.add_planned(if is_planned { operations } else { 0 });
        }
        if let Some(trace) = trace {
            self.open_traces -= 1;
            self.traces.push(Trace {
                started: self.time(started),
                ended: self.time(now),
                ..*trace
            });
        }
    }

    /// Ends a span whose batch has failed. The span is then in the timeline, but not in the statistics.
    pub fn close_trace(&mut self, span: OpenSpan) {
        let started = self.time(span.decided.max(self.last_span_end));
        let ended = self.time(Instant::now());
        self.traces.extend(span.trace.map(|trace| Trace { started, ended, ..*trace }));
    }

    /// Counts an unnegotiated operation that has just ended.
    pub fn add_unnegotiated(
        &mut self,
        descriptor: &Arc<Descriptor>,
        bytes: usize,
        started: Instant,
    ) {
        self.last_span_end = Instant::now();
        self.recorder.record(descriptor, started);
        let mut stats = self.stats.lock();
        stats.set_elapsed(self.last_span_end - self.job_start);
        match descriptor.signature {
            Signature::Control => stats.add_wait(None, self.last_span_end - started),
            _ => stats.add_batch(1, bytes, self.last_span_end - started),
        }
    }

    /// Moves the start of the recent period on. The period stands still while no operation ends, so the
    /// report of a job that is stuck still shows how the job ran before.
    pub fn handle_tick(&mut self) {
        let stats = self.stats.lock();
        if stats.elapsed() >= self.earlier[1].elapsed() + RECENT {
            self.earlier.swap(0, 1);
            self.earlier[1].clone_from(&stats);
        }
    }

    pub fn total_usage(&self) -> Usage {
        self.stats.lock().usage(self.rank)
    }

    /// The part of the rank's report that is about its past.
    pub fn report(&self) -> RankReport {
        let recent = self.stats.lock().since(&self.earlier[0]).usage(self.rank);
        RankReport {
            rank: self.rank,
            done: self.recorder.last(REPORTED),
            idle: self.last_span_end.elapsed(),
            step: self.recorder.step(self.job_start + self.earlier[0].elapsed()),
            total: self.total_usage(),
            recent,
            ..RankReport::default()
        }
    }

    /// Counts operations that were given shared buffers, but have copied them.
    pub fn add_fallbacks(&self, count: usize) {
        if count > 0 {
            self.stats.lock().add_fallbacks(count);
        }
    }

    /// The time of a moment in the timeline.
    pub fn time(&self, moment: Instant) -> u64 {
        (moment - self.job_start).as_nanos() as u64
    }
}
