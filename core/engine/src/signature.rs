//! What both ends of an edge must agree on before data flows.

use std::fmt;

use bluefog_membership::Rank;
use bluefog_tensor::{DType, Shape, Tensor};
use serde::{Deserialize, Serialize};

/// An operation, with the arguments that all its ranks must share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    NeighborAllreduce,
    HierarchicalNeighborAllreduce,
    NeighborAllgather,
    NeighborSwap,
    PairGossip,
    Allreduce { average: bool, local: bool },
    Allgather,
    Broadcast { root: Rank },
    Barrier,
    Drain,
    Copy,
    WinCreate,
    WinFree,
    WinPut,
    WinAccumulate,
    WinGet,
    WinUpdate,
    WinRead,
    WinMutex,
}

impl Kind {
    /// Stands for a call that was rejected before its kind mattered; peers see only the reason.
    pub const ANY: Self = Self::Barrier;

    /// The name under which users call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::NeighborAllreduce => "neighbor_allreduce",
            Self::HierarchicalNeighborAllreduce => "hierarchical_neighbor_allreduce",
            Self::NeighborAllgather => "neighbor_allgather",
            Self::NeighborSwap => "neighbor_swap",
            Self::PairGossip => "pair_gossip",
            Self::Allreduce { .. } => "allreduce",
            Self::Allgather => "allgather",
            Self::Broadcast { .. } => "broadcast",
            Self::Barrier => "barrier",
            Self::Drain => "join",
            Self::Copy => "copy",
            Self::WinCreate => "win_create",
            Self::WinFree => "win_free",
            Self::WinPut => "win_put",
            Self::WinAccumulate => "win_accumulate",
            Self::WinGet => "win_get",
            Self::WinUpdate => "win_update",
            Self::WinRead => "win_read",
            Self::WinMutex => "win_mutex",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Allreduce { average, local } => {
                let scope = if *local { " over the machine" } else { "" };
                write!(f, " ({}{scope})", if *average { "mean" } else { "sum" })
            }
            Self::Broadcast { root } => write!(f, " from rank {root}"),
            _ => Ok(()),
        }
    }
}

/// A tensor without its elements.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Form {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) layout: u64,
}

impl Form {
    /// The shape of one entry along dimension 0. A scalar counts as one row.
    pub(crate) fn row(&self) -> &[usize] {
        self.shape.get(1..).unwrap_or_default()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.shape.iter().fold(self.dtype.size(), |bytes, &len| bytes.saturating_mul(len))
    }

    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self {
            dtype: tensor.dtype(),
            shape: Shape::from_slice(tensor.shape()),
            layout: tensor.layout(),
        }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of shape {:?}", self.dtype, self.shape)?;
        if self.layout != 0 {
            let layout = self.layout;
            write!(f, " (a bucket of tensors whose shapes and strides hash to {layout:x})")?;
        }
        Ok(())
    }
}

/// One rank's call, as its peers see it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    pub(crate) kind: Kind,
    pub(crate) form: Option<Form>,
    /// The name of the window that it acts on.
    pub(crate) window: Option<Box<str>>,
}

impl Signature {
    /// The signature of a call on `tensor`.
    pub fn new(kind: Kind, tensor: Option<&Tensor>) -> Self {
        Self { kind, form: tensor.map(Form::of), window: None }
    }

    /// Gathers may differ in their first dimension.
    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        match (self.kind, &self.form, &other.form) {
            (Kind::Allgather | Kind::NeighborAllgather, Some(ours), Some(theirs)) => {
                self.kind == other.kind && ours.dtype == theirs.dtype && ours.row() == theirs.row()
            }
            _ => self == other,
        }
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.kind.fmt(f)?;
        self.window.iter().try_for_each(|name| write!(f, " {name:.80?}"))?;
        self.form.iter().try_for_each(|form| write!(f, " on {form}"))
    }
}
