"""The Prefect flow that runs a study, its driver process, and the runner of the queue."""
