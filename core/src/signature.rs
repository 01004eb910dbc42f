//! What both ends of an edge must agree on before data flows.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{DType, Rank, Shape, Tensor};

/// An operation, with the arguments that all its ranks must share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Kind {
    NeighborAllreduce,
    Allreduce { average: bool },
    Broadcast { root: Rank },
    Barrier,
}

impl Kind {
    /// The name under which users call it.
    pub fn name(self) -> &'static str {
        match self {
            Self::NeighborAllreduce => "neighbor_allreduce",
            Self::Allreduce { .. } => "allreduce",
            Self::Broadcast { .. } => "broadcast",
            Self::Barrier => "barrier",
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())?;
        match self {
            Self::Allreduce { average } => f.write_str(if *average { " (mean)" } else { " (sum)" }),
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
    pub(crate) fn of(tensor: &Tensor) -> Self {
        Self { dtype: tensor.dtype, shape: tensor.shape.clone(), layout: tensor.layout }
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
}

impl Signature {
    pub(crate) fn new(kind: Kind, tensor: Option<&Tensor>) -> Self {
        Self { kind, form: tensor.map(Form::of) }
    }

    pub(crate) fn agrees_with(&self, other: &Self) -> bool {
        self == other
    }
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.form {
            Some(form) => write!(f, "{} on {form}", self.kind),
            None => self.kind.fmt(f),
        }
    }
}
