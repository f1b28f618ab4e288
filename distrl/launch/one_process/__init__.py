"""`Runtime.one_process`: all of a run's roles take turns in the caller's process, on tables in memory."""
