//! The status as JSON. `docs/status.md` lists the fields, which later releases must keep.

use serde_json::{Value, json};

use super::ask::Job;
use super::findings::{Row, rates};

pub fn of_jobs(jobs: &[Job]) -> Value {
    json!({"jobs": jobs.iter().map(of_job).collect::<Vec<_>>()})
}

fn of_job(job: &Job) -> Value {
    let open = job.coordinator.iter().flat_map(|coordinator| &coordinator.open).map(|it| {
        json!({
            "operation": it.title,
            "process_set": it.key.set.0,
            "waiting": it.waiting.iter().collect::<Vec<_>>(),
            "missing": it.missing.iter().collect::<Vec<_>>(),
            "waited_seconds": it.waited.as_secs_f64(),
        })
    });
    let plans = job.coordinator.iter().flat_map(|coordinator| &coordinator.plans).map(|it| {
        let batches =
            it.buckets.iter().map(|it| json!({"operations": it.calls, "bytes": it.bytes}));
        json!({
            "process_set": it.set.0,
            "first_operation": it.first,
            "batches": batches.collect::<Vec<_>>(),
        })
    });
    json!({
        "id": job.id,
        "command": job.command,
        "age_seconds": job.age.as_secs_f64(),
        "findings": job.findings(),
        "step_seconds": job.step().map(|step| step.as_secs_f64()),
        "ranks": job.rows().iter().map(of_rank).collect::<Vec<_>>(),
        "open_operations": open.collect::<Vec<_>>(),
        "open_operation_count": job.coordinator.as_ref().map(|it| it.open_count),
        "plans": plans.collect::<Vec<_>>(),
    })
}

fn of_rank(&Row { rank, member, state, report, waited_for }: &Row<'_>) -> Value {
    json!({
        "rank": rank,
        "host": member.hostname,
        "pid": member.pid,
        "state": state,
        "operations_per_second": report.map(|it| rates(it)[0]),
        "bytes_per_second": report.map(|it| rates(it)[1]),
        "waited_for_seconds": waited_for.as_secs_f64(),
        "idle_seconds": report.map(|it| it.idle.as_secs_f64()),
        "last_operations": report.map(|it| &it.done),
        "line": report.map(|it| &it.line),
        "stacks": report.map(|it| &it.stacks),
    })
}
