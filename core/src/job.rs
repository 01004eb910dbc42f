//! Joining a job and leaving it. MPI introduces the ranks; those of one host then share memory.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::{env, io};

use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator as _, CommunicatorCollectives, Root};

use crate::link::mpi::{MpiLink, Session};
use crate::link::shm::{Address, Segment, ShmLink};
use crate::link::{Bells, Link, Router};
use crate::{Communicator, Fault, Rank, SetupError};

/// Which links to use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Shared memory within a host, and MPI between hosts.
    #[default]
    Auto,
    /// MPI everywhere.
    Mpi,
}

/// This process's membership of a job.
pub struct Job {
    communicator: Communicator,
    /// For each rank, the lowest rank of its host.
    hosts: Vec<Rank>,
    session: Option<Session>,
    finished: AtomicBool,
    on_finishing: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Job {
    /// Joins the job that `mpirun` or `bfrun` started, or makes a job of one. Collective; call it
    /// once in a process. MPI may have been started already.
    pub fn join(transport: Transport) -> Result<Arc<Self>, SetupError> {
        let is_launched =
            ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK"].iter().any(|name| env::var_os(name).is_some());
        if !is_launched {
            let communicator = Communicator::local(1)?.remove(0);
            return Ok(Self::new(communicator, vec![0], None));
        }
        let session = Session::start()?;
        let world = session.world();
        let (rank, size) = (world.rank() as Rank, world.size() as usize);
        let host = world.split_shared(world.rank());
        let neighbours = gather(&host, rank);
        let hosts = gather(&world, neighbours[0]);
        let is_one_host = neighbours.len() == size;
        let near = share_memory(&host, neighbours, rank, transport);
        let local_link = if near.is_some() { "shared memory" } else { "MPI" };
        tracing::info!("rank {rank} of {size} has joined; within its host it uses {local_link}");
        let far = || session.channel().map(MpiLink::new);
        let bells: Box<dyn AsRef<Bells> + Send + Sync> = match &near {
            Some(near) => Box::new(near.bells().map_err(unshared)?),
            None => Box::new(Bells::default()),
        };
        let link: Box<dyn Link> = match near {
            Some(near) if is_one_host => Box::new(near),
            Some(near) => Box::new(Router::new(near, far()?)),
            None => Box::new(far()?),
        };
        let communicator = Communicator::new(rank, size, link, bells)?;
        let job = Self::new(communicator, hosts, Some(session));
        job.finish_before_mpi_does(Arc::downgrade(&job));
        Ok(job)
    }

    fn new(communicator: Communicator, hosts: Vec<Rank>, session: Option<Session>) -> Arc<Self> {
        let (finished, on_finishing) = Default::default();
        Arc::new(Self { communicator, hosts, session, finished, on_finishing })
    }

    /// Has `hook` run once all ranks have ended, before MPI is finalized. The first hook stands.
    pub fn on_finishing(&self, hook: impl Fn() + Send + Sync + 'static) {
        self.on_finishing.get_or_init(|| Box::new(hook));
    }

    /// Whoever else finalizes MPI would wait there for peers that may be waiting for us.
    fn finish_before_mpi_does(&self, job: Weak<Self>) {
        if let Some(session) = &self.session {
            session.before_finalize(move || {
                if let Some(job) = job.upgrade() {
                    job.finish();
                }
            });
        }
    }

    /// The connection to the other ranks.
    pub fn communicator(&self) -> &Communicator {
        &self.communicator
    }

    /// For each rank, the lowest rank of its host.
    pub fn hosts(&self) -> &[Rank] {
        &self.hosts
    }

    fn finish(&self) {
        if !self.communicator.is_forked() && !self.finished.swap(true, Ordering::SeqCst) {
            // Whoever declares a loss also reports it.
            if let Err(error) = self.communicator.finish()
                && !matches!(error.fault, Fault::Lost { .. })
            {
                tracing::warn!("not every rank ended normally: {error}");
            }
            self.communicator.stop();
            self.on_finishing.get().iter().for_each(|hook| hook());
        }
    }

    /// Waits until every rank has left, telling any that waits for another call that there will be
    /// none, and finalizes MPI if `join` started it.
    ///
    /// A rank that fails should exit without leaving, so that the launcher stops the job.
    pub fn leave(&self) {
        self.finish();
        // Finalizing would wait for a rank that has been lost.
        let may_finalize =
            !self.communicator.is_forked() && self.communicator.view().lost().is_empty();
        if let Some(session) = self.session.as_ref().filter(|_| may_finalize) {
            session.end();
        }
    }
}

fn unshared(source: io::Error) -> SetupError {
    SetupError::System { action: "share memory", source }
}

fn gather(comm: &SimpleCommunicator, value: usize) -> Vec<usize> {
    let mut values = vec![0; comm.size() as usize];
    comm.all_gather_into(&value, &mut values[..]);
    values
}

/// Links the ranks of one host, if all of them can and want to.
fn share_memory(
    host: &SimpleCommunicator,
    ranks: Vec<Rank>,
    rank: Rank,
    transport: Transport,
) -> Option<ShmLink> {
    let created = (host.rank() == 0).then(|| Segment::create(ranks.len()));
    let mut address = Address::default();
    if let Some(Ok(segment)) = &created {
        address = segment.address().unwrap_or_default();
    }
    host.process_at_rank(0).broadcast_into(&mut address[..]);
    let segment = created.unwrap_or_else(|| Segment::open(address, ranks.len()));
    let link = segment.and_then(|segment| ShmLink::new(segment, ranks, rank));
    if let (Err(error), Transport::Auto) = (&link, transport) {
        tracing::warn!("rank {rank} cannot share memory ({error}), so its host uses MPI");
    }
    let is_ready = link.is_ok() && transport == Transport::Auto;
    let all_are_ready = !gather(host, is_ready.into()).contains(&0);
    link.ok().filter(|_| all_are_ready)
}

impl Communicator {
    /// All the ranks of a job inside this process, linked by shared memory: one for each thread.
    pub fn local(size: usize) -> Result<Vec<Self>, SetupError> {
        let links = ShmLink::all(size).map_err(unshared)?;
        let connect = |(rank, link): (Rank, ShmLink)| {
            let bells = link.bells().map_err(unshared)?;
            Self::new(rank, size, Box::new(link), Box::new(bells))
        };
        links.into_iter().enumerate().map(connect).collect()
    }
}
