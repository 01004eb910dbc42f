//! The tensors of an operation, and the checks of them that several operations share.

use bluefog_tensor::{Alias, DType, Region, Tensor};

use crate::{Call, Fault, Kind, Signature};

/// An operation's input, and the tensor that receives its result.
pub struct Operands {
    pub(super) input: Tensor,
    pub(super) output: Tensor,
}

impl Operands {
    /// The result overwrites the input.
    pub fn in_place(tensor: Tensor) -> Self {
        Self { input: tensor.with_region(tensor.region().share()), output: tensor }
    }

    /// The input is only read. `None` unless the output has the same dtype, length and device.
    pub fn new(input: Tensor, output: Tensor) -> Option<Self> {
        output.is_like(&input).then_some(Self { input, output })
    }

    pub(super) fn parts(&self) -> (DType, &Region, &Region) {
        (self.input.dtype(), self.input.region(), self.output.region())
    }

    pub(super) fn signature(&self, kind: Kind) -> Signature {
        Signature::new(kind, Some(&self.input))
    }
}

/// The input and the output, which may be the same bytes. It is no method, so that only the
/// library's own crates get it.
pub fn into_tensors(operands: Operands) -> (Tensor, Tensor) {
    (operands.input, operands.output)
}

pub(super) const FLOAT_HINT: &str = "convert it to a floating-point dtype";

pub(super) fn check_float(call: &Call, tensor: &Tensor, hint: &str) -> Result<(), Fault> {
    match tensor.dtype() {
        dtype if dtype.is_float() => Ok(()),
        dtype => Err(call.reject(format!("cannot average a tensor of {dtype}; {hint}"))),
    }
}
