"""What all collectives build on: the job, process sets, and the way into the engine."""
