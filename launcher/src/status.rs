//! `bfrun status HOST:PORT`: the ranks of a running job, and their steps.

use std::fmt::Write;

use bluefog_consensus::Status;
use bluefog_membership::{Position, Process, Stage};

use crate::diagnosis::Failure;
use crate::open_job::contact;
use crate::options::StatusOptions;
use crate::output::{print_notice, print_text};
use crate::variables::Environment;
use crate::words::counted;

pub fn run(options: &StatusOptions) -> Result<(), Failure> {
    let (_, status) = contact(&options.contacts, &Environment::current())?;
    if !status.has_majority {
        print_notice(
            "the rank that has answered is cut off from the job, so this may be out of date",
        )?;
    }
    Ok(print_text(describe(&status))?)
}

fn describe(status: &Status) -> String {
    let (state, terms) = (&status.state, status.state.terms);
    let (members, most) =
        (counted(state.members().count(), "member"), terms.max_ranks.unwrap_or(0));
    let mut text = format!(
        "view {}: {members}, with --min-np {} and --max-np {most}\n",
        state.view.number(),
        terms.min_ranks
    );
    let mut processes = Vec::from_iter(&state.processes);
    processes.sort_by_key(|it| it.rank);
    let heading = ["rank", "host", "address", "step", "role"].map(String::from);
    let rows: Vec<_> =
        [heading].into_iter().chain(processes.iter().map(|it| row(status, it))).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let [ranks, hosts, addresses, steps] = [0, 1, 2, 3].map(width);
    for [rank, host, address, step, role] in &rows {
        let _ = writeln!(
            text,
            "{rank:>ranks$}  {host:hosts$}  {address:addresses$}  {step:>steps$}  {role}"
        );
    }
    text
}

fn row(status: &Status, process: &Process) -> [String; 5] {
    let position = status.progress.get(&process.incarnation).map(|it| it.position);
    // A position is that of the next step.
    let step = match position.filter(|_| process.is_member()) {
        Some(Position { step: next @ 1.., .. }) => (next - 1).to_string(),
        _ => "-".into(),
    };
    let role = match process.stage {
        Stage::Member if status.voters.contains(&process.incarnation) => "member, votes",
        Stage::Member => "member",
        Stage::Starting => "newcomer, starting",
        Stage::Waiting(_) => "newcomer, waiting to enter",
    };
    let host = process.address.host.split(' ').next().unwrap_or_default().escape_debug();
    [process.rank.to_string(), host.to_string(), process.address.ip.to_string(), step, role.into()]
}
