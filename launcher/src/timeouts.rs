//! The waits of a running job that have no option. Tests shorten them through the environment:
//! `BFRUN_REMINDER_MS=100` sets `reminder` to 100 ms, and likewise for the other fields.

use std::time::Duration;

use crate::variables::Environment;

#[derive(Clone, Copy, Default)]
pub struct Timeouts {
    /// For the rank that caused a failure to fail too, and for a rank that has raised to exit.
    pub root_cause: Duration,
    /// For the ranks that have heard of a loss to raise an exception, before they are signalled.
    pub raise: Duration,
    /// For a wrapper to confirm that it has killed its rank, before its host counts as cut off.
    pub confirmation: Duration,
    /// For a stop to finish, before bfrun says which ranks it is waiting for.
    pub reminder: Duration,
    /// For the processes that a rank leaves behind, from SIGTERM to SIGKILL. Python's resource
    /// tracker unlinks shared memory in this time.
    pub leftovers: Duration,
    /// For someone to read the rest of bfrun's output, once bfrun has been signalled.
    pub last_output: Duration,
}

impl Timeouts {
    pub fn new(environment: &Environment) -> Self {
        let read = |name: &str, default: u32| {
            let given = environment.text(&format!("BFRUN_{name}_MS"));
            Duration::from_millis(given.and_then(|it| it.parse().ok()).unwrap_or(default).into())
        };
        Self {
            root_cause: read("ROOT_CAUSE", 2_000),
            raise: read("RAISE", 1_000),
            confirmation: read("CONFIRMATION", 5_000),
            reminder: read("REMINDER", 5_000),
            leftovers: read("LEFTOVERS", 1_000),
            last_output: read("LAST_OUTPUT", 2_000),
        }
    }
}
