//! GPUs: the driver, NCCL, the kernels, and the thread that uses them. docs/gpu.md gives the rules.
//!
//! Nothing here is loaded before an operation has a CUDA tensor. Which edges use NCCL, and in
//! what order, is for the engine to decide.

mod connection;
mod detour;
mod driver;
mod kernel;
mod member;
mod nccl;
mod stock;
mod work;
mod worker;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Sender;
use parking_lot::Mutex;

pub(crate) use self::connection::{Connection, Stage, view_of};
pub(crate) use self::detour::Detour;
use self::driver::Context;
pub use self::driver::Stream;
pub(crate) use self::kernel::Plan;
pub use self::nccl::Nccl;
pub(crate) use self::nccl::{Group, UniqueId, dotted};
use self::stock::Stock;
use self::work::Order;
pub(crate) use self::work::{Access, Fence, Receipt, Work};
use self::worker::Worker;
use crate::{Fault, Rank};

/// A GPU's number in its process.
pub type Device = u32;

/// The error names the call that failed, and a likely cause.
type Result<T> = std::result::Result<T, String>;

/// Where memory that a GPU can reach lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Space {
    Device,
    Pinned,
}

/// How CUDA tensors travel.
#[derive(Clone, Debug, Default)]
pub struct GpuSettings {
    /// The NCCL to load, instead of the one that the process has.
    pub nccl_library: Option<PathBuf>,
    /// The [names](crate::Kind::name) of the operations that keep off NCCL.
    pub by_host: Vec<String>,
    /// How long NCCL may go without finishing anything.
    pub timeout: Option<Duration>,
}

/// A device that is in use.
pub(crate) struct Gpu {
    pub device: Device,
    pub connection: Arc<Connection>,
    context: Arc<Context>,
    stock: Arc<Stock>,
    orders: Sender<Order>,
}

impl Gpu {
    /// Ranks of one host that have either in common share a GPU.
    pub fn names(&self) -> [[u8; 16]; 2] {
        self.context.names
    }
}

/// The devices of one rank.
pub(crate) struct Gpus {
    pub connection: Arc<Connection>,
    rank: Rank,
    open: Mutex<Vec<Arc<Gpu>>>,
}

impl Gpus {
    /// `ring` wakes whoever drives the engine.
    pub fn new(rank: Rank, ring: impl Fn() + Send + Sync + 'static) -> Self {
        Self { connection: Arc::new(Connection::new(rank, ring)), rank, open: Mutex::default() }
    }

    fn get(&self, device: Device) -> Result<Arc<Gpu>> {
        let mut open = self.open.lock();
        if let Some(gpu) = open.iter().find(|gpu| gpu.device == device) {
            return Ok(gpu.clone());
        }
        let (context, stock) = (Context::retain(device)?, Stock::new(device));
        let connection = self.connection.clone();
        let orders = Worker::spawn(context.clone(), stock.clone(), connection.clone())?;
        open.push(Arc::new(Gpu { device, connection, context, stock, orders }));
        Ok(open[open.len() - 1].clone())
    }

    /// For an operation that follows all that the program has put on `stream` so far.
    pub fn access(
        &self,
        device: Device,
        stream: Stream,
    ) -> std::result::Result<Arc<Access>, Fault> {
        let blame = |reason| self.connection.fault(reason);
        let gpu = self.get(device).map_err(blame)?;
        let current = gpu.context.enter().map_err(blame)?;
        if current.is_capturing(stream).map_err(blame)? {
            let reason = "a CUDA graph cannot capture this call; make it outside the graph".into();
            return Err(Fault::Refused { rank: self.rank, reason });
        }
        let ready = gpu.stock.mark(&current, stream).map_err(blame)?;
        Ok(Access::new(gpu, ready))
    }
}
