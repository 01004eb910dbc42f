//! What both ends of an edge must agree on before data flows.

use std::fmt;

use bluefog_membership::Rank;
use bluefog_tensor::{DType, Shape, Tensor};
use serde::{Deserialize, Serialize};

/// An operation, with the arguments that all its ranks must share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
#[allow(missing_docs)]
pub enum Kind {
    NeighborAllreduce,
    HierarchicalNeighborAllreduce {
        sharded: bool,
    },
    NeighborAllgather,
    NeighborSwap,
    PairGossip,
    Allreduce {
        average: bool,
        local: bool,
    },
    Allgather,
    Broadcast {
        root: Rank,
    },
    Barrier,
    #[strum(serialize = "join")]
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
        self.into()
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
            Self::HierarchicalNeighborAllreduce { sharded: true } => f.write_str(" (in shards)"),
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
        let shape = Shape::from_slice(tensor.shape());
        Self { dtype: tensor.dtype(), shape, layout: tensor.layout() }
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
