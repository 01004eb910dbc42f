//! The hosts of a running job: has each agent start its part, and tells when one is lost.

use std::sync::Arc;

use bluefog_control::Stream;
use crossbeam_channel::Sender;

use super::connections::Connections;
use super::job::Event;
use crate::agent::{self, Agent, Ending};
use crate::diagnosis::{Context, SystemError};
use crate::hosts::Host;
use crate::output::{Printer, Source};
use crate::plan::{Plan, Site};
use crate::protocol::{Request, socket_name};
use crate::scratch::Scratch;
use crate::tunnel;

pub struct Hosts {
    agents: Vec<Agent>,
    /// The launching host's folders, in case its agent is killed.
    _scratch: Scratch,
}

impl Hosts {
    pub fn start(
        plan: &Plan,
        mut agents: Vec<Agent>,
        sites: &[Site],
        connections: &Arc<Connections>,
        printer: &Printer,
        events: &Sender<Event>,
    ) -> Result<Self, SystemError> {
        let (hosts, sender, ours) = (plan.hosts.clone(), events.clone(), &sites[plan.local()]);
        let on_lost = move |index: usize| _ = sender.send(lost(&hosts[index]));
        let tunnel = ours.endpoint.as_ref().map(|endpoint| {
            let others: Vec<_> = (0..sites.len()).filter(|&index| index != plan.local()).collect();
            let name = socket_name(&plan.job, &ours.info.hostname);
            tunnel::listen(endpoint.address, name, &others, plan.options.host_timeout(), on_lost)
        });
        let tunnel = tunnel.transpose().context("listen for the other hosts")?;

        for (index, (agent, host)) in agents.iter_mut().zip(plan.hosts.clone()).enumerate() {
            if let Some(output) = agent.take_output() {
                let source = Source { rank: None, stream: Stream::Stderr };
                printer.attach(source, output, without_false_alarm);
            }
            let (events, connections) = (events.clone(), connections.clone());
            agent.on_end(move |ending| match ending {
                Ending::Mpirun(exit) => _ = events.send(Event::MpirunEnded(exit)),
                Ending::Ssh if connections.has_agent(index) => {}
                Ending::Ssh | Ending::Agent => _ = events.send(lost(&host)),
            });
        }
        // The wrappers that mpirun starts need their hosts' agents to listen already.
        let is_held = |index: usize| plan.mpirun.is_some() && index == plan.local();
        for (index, agent) in agents.iter().enumerate().filter(|(index, _)| !is_held(*index)) {
            agent.send(Request::Launch(plan.spec(index, sites, tunnel.as_ref()).into()));
        }
        Ok(Self { agents, _scratch: Scratch(ours.info.folders.clone()) })
    }

    /// Call this once the agents of all other hosts have connected.
    pub fn start_mpirun(&self, plan: &Plan, sites: &[Site]) {
        self.agents[plan.local()]
            .send(Request::Launch(plan.spec(plan.local(), sites, None).into()));
    }

    /// Waits for the agents to remove what is left. They must have been disconnected.
    pub fn finish(self) {
        agent::shut_down(self.agents);
    }
}

fn lost(host: &Host) -> Event {
    Event::HostLost(host.name.clone(), host.ranks.clone())
}

/// Drops a warning that mpirun 5 gives whenever its ssh starts quickly, and itself ignores.
fn without_false_alarm(output: &[u8]) -> Vec<u8> {
    let lines = output.split_inclusive(|&byte| byte == b'\n');
    let is_alarm = |line| String::from_utf8_lossy(line).contains("plm:ssh: Warning: setpgid(");
    lines.filter(|line| !is_alarm(line)).flatten().copied().collect()
}
