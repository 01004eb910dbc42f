//! Bytes with a dtype and a shape.

use smallvec::SmallVec;

use crate::{DType, Device, Element, Region};

/// The extent of each dimension.
pub type Shape = SmallVec<[usize; 4]>;

/// A dense array. An operation takes its tensors and gives the result back, so that nothing else
/// can touch them meanwhile.
#[derive(Debug)]
pub struct Tensor {
    pub(crate) region: Region,
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) layout: u64,
}

impl Tensor {
    /// Views `region` as a tensor; `None` unless its length is that of the shape.
    pub fn new(region: Region, dtype: DType, shape: Shape) -> Option<Self> {
        let len = shape.iter().try_fold(dtype.size(), |len, &extent| len.checked_mul(extent))?;
        (len == region.len()).then_some(Self { region, dtype, shape, layout: 0 })
    }

    /// Marks a flat tensor with a digest of the tensors that it is made of. Ranks whose digests
    /// differ get a mismatch, even if their totals agree.
    pub fn with_layout(self, layout: u64) -> Self {
        Self { layout, ..self }
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The extent of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The GPU that holds it, unless the host does.
    pub fn device(&self) -> Option<Device> {
        self.region.device()
    }

    /// The digest that [`with_layout`](Self::with_layout) gave it, or else 0.
    pub fn layout(&self) -> u64 {
        self.layout
    }

    /// The bytes.
    pub fn region(&self) -> &Region {
        &self.region
    }

    /// The bytes, without the dtype and the shape.
    pub fn into_region(self) -> Region {
        self.region
    }

    /// A copy of the elements; `None` if they are of another type, or on a GPU.
    pub fn to_vec<T: Element>(&self) -> Option<Vec<T>> {
        (T::DTYPE == self.dtype && self.device().is_none()).then(|| self.region.to_vec())
    }

    /// Whether both have the same dtype, length and device.
    pub fn is_like(&self, other: &Self) -> bool {
        let facts = |tensor: &Self| (tensor.dtype, tensor.region.len(), tensor.device());
        facts(self) == facts(other)
    }

    /// A tensor like this one in other bytes. Panics unless they are as many.
    pub fn with_region(&self, region: Region) -> Self {
        assert_eq!(region.len(), self.region.len());
        Self { region, shape: self.shape.clone(), ..*self }
    }
}

impl<T: Element> From<Vec<T>> for Tensor {
    fn from(values: Vec<T>) -> Self {
        let shape = Shape::from_slice(&[values.len()]);
        Self { region: Region::from_vec(values), dtype: T::DTYPE, shape, layout: 0 }
    }
}
