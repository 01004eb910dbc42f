//! From the command line to a plan, through the checks, to a running job.

pub mod daemon;
mod environment;
mod mpirun;
mod plan;

use std::io::{self, Write};

use crate::checks::{self, Findings, Link, Subject};
use crate::error::{Error, Result};
use crate::guard::{self, Duty, Guard};
use crate::options::Options;
use crate::output::{Copies, print_text};
use crate::supervise;
use crate::variables::Environment;
pub use mpirun::Installation;
pub use plan::Plan;

/// A host that has passed the checks.
pub struct Post {
    pub guard: Guard,
    pub link: Option<Link>,
    /// Still without a command and a token.
    pub duty: Duty,
}

pub fn run(options: &Options) -> Result<()> {
    let environment = Environment::current();
    let plan = Plan::new(options, &environment)?;
    if options.dry_run {
        return print_text(plan.describe());
    }
    if options.verbose {
        tell(&plan.describe())?;
    }
    let Findings { guards, facts, links, problems, notices } = checks::run(&Subject {
        hosts: &plan.hosts,
        options: &options.cluster,
        environment: &environment,
        executable: &plan.executable,
        mpirun: Some(&plan.installation.mpirun),
        is_thorough: false,
    });
    let guards = guards.into_iter().flatten();
    if !problems.is_empty() {
        guard::dismiss(guards);
        return Err(Error::Checks(problems));
    }
    for notice in notices {
        tell(format!("notice: {notice}\n").as_bytes())?;
    }
    let launcher = links[plan.local()].clone();
    let mut posts = Vec::new();
    for (host, ((guard, facts), link)) in plan.hosts.iter().zip(guards.zip(facts).zip(links)) {
        if let Some(link) = link.as_ref().filter(|_| options.verbose) {
            tell(format!("network: {} uses {link}\n", host.name).as_bytes())?;
        }
        let cores = facts.map_or(1, |facts| facts.cores);
        let duty = plan.duty(host, cores, link.as_ref(), launcher.as_ref());
        posts.push(Post { guard, link, duty });
    }
    let copies = Copies::new(options.tag_output, options.output_dir.as_deref(), options.ranks)?;
    supervise::run(&plan, posts, copies).map_err(|error| plan.locate(error))
}

fn tell(text: &[u8]) -> Result<()> {
    io::stderr().write_all(text).map_err(Error::Output)
}
