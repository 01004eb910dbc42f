//! The guards of a running job: starts Open MPI's process on each host, and tells when one ends.

use std::ffi::OsString;
use std::io;

use crossbeam_channel::Sender;

use super::Message;
use super::job::Event;
use crate::control::{Server, Stream, random_token};
use crate::error::Error;
use crate::guard::{self, Request, Scratch};
use crate::launch::daemon::{Daemon, without_false_alarm};
use crate::launch::{Plan, Post};
use crate::output::{Printer, Source};
use crate::process::Exit;
use crate::variables::Environment;

pub struct Posts<'a> {
    plan: &'a Plan<'a>,
    posts: Vec<Post>,
    /// The launching host's folders, in case its guard is killed.
    _scratch: Scratch,
}

impl<'a> Posts<'a> {
    /// Starts mpirun, which will ask for the daemons.
    pub fn start(
        plan: &'a Plan,
        mut posts: Vec<Post>,
        server: &Server,
        printer: &Printer,
        messages: &Sender<Message>,
    ) -> io::Result<Self> {
        for (index, Post { guard, duty, .. }) in posts.iter_mut().enumerate() {
            duty.token = random_token()?; // Hosts may share their temporary folder.
            let control = server.environment().map(|(name, it)| (name.into(), Some(it.into())));
            duty.environment.extend(control);
            if let Some(output) = guard.take_output() {
                printer.attach(
                    Source { rank: None, stream: Stream::Stderr },
                    output,
                    without_false_alarm,
                );
            }
            let messages = messages.clone();
            guard.on_end(move |exit| drop(messages.send(Message::PostEnded(index, exit))));
        }
        let Post { guard, duty, .. } = &mut posts[plan.local()];
        duty.command = plan.mpirun.clone();
        guard.send(&Request::Run(duty.clone()));
        let scratch = Scratch::new(&duty.token, &Environment::current());
        Ok(Self { plan, posts, _scratch: scratch })
    }

    /// `words` are what mpirun would have given to ssh. Each host runs one daemon at most.
    pub fn start_daemon(&mut self, words: &[OsString]) -> Option<Event> {
        let daemon = Daemon::parse(words, &self.plan.labels);
        let Some(mut daemon) = daemon.filter(|it| self.posts[it.host].duty.command.is_empty())
        else {
            return Some(Event::Failed(Error::StrangeDaemon(words.join(" ".as_ref()))));
        };
        let link = |index: usize| self.posts[index].link.as_ref();
        if let Some((ours, theirs)) = link(self.plan.local()).zip(link(daemon.host)) {
            daemon.rename_interface(&ours.interface, &theirs.interface);
        }
        let Post { guard, duty, .. } = &mut self.posts[daemon.host];
        duty.command = daemon.command;
        duty.environment.extend(daemon.environment.into_iter().map(|(name, it)| (name, Some(it))));
        guard.send(&Request::Run(duty.clone()));
        None
    }

    /// What it means for the job that a host's process has ended, or its guard is lost.
    pub fn interpret(&self, index: usize, exit: Option<Exit>) -> Event {
        let host = &self.plan.hosts[index];
        match host.is_local() {
            true => Event::MpirunEnded(exit.unwrap_or(Exit::Code(1))),
            false => Event::HostEnded { host: host.name.clone(), ranks: host.ranks.clone(), exit },
        }
    }

    /// Has the guards remove what is left, and waits for that.
    pub fn finish(self) {
        guard::dismiss(self.posts.into_iter().map(|post| post.guard));
    }
}
