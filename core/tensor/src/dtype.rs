//! Element types.

use std::fmt;

use serde::{Deserialize, Serialize};
use strum::{EnumString, IntoStaticStr};

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, EnumString, IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs)]
pub enum DType {
    Float16,
    BFloat16,
    Float32,
    Float64,
    Complex64,
    Complex128,
    Int8,
    Int16,
    Int32,
    Int64,
    UInt8,
    UInt16,
    UInt32,
    UInt64,
    Bool,
    /// It can be moved but not added. The label is the start of its name, and the tag a hash of it.
    #[strum(disabled)]
    Opaque {
        size: u32,
        tag: u32,
        label: [u8; 16],
    },
}

impl DType {
    /// The type that numpy and torch call `name`. An unknown name gives an opaque type.
    pub fn named(name: &str, size: u32) -> Self {
        let tag = xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32;
        let label = std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0));
        name.parse().unwrap_or(Self::Opaque { size, tag, label })
    }

    /// Bytes per element.
    pub fn size(self) -> usize {
        match self {
            Self::Int8 | Self::UInt8 | Self::Bool => 1,
            Self::Float16 | Self::BFloat16 | Self::Int16 | Self::UInt16 => 2,
            Self::Float32 | Self::Int32 | Self::UInt32 => 4,
            Self::Float64 | Self::Complex64 | Self::Int64 | Self::UInt64 => 8,
            Self::Complex128 => 16,
            Self::Opaque { size, .. } => size as usize,
        }
    }

    /// What divides the address of an element that a GPU can add.
    pub fn alignment(self) -> usize {
        match self {
            Self::Complex64 | Self::Complex128 => self.size() / 2,
            Self::Opaque { .. } => 1,
            _ => self.size(),
        }
    }

    /// Whether elements can be multiplied by a weight.
    pub fn is_float(self) -> bool {
        use DType::*;
        matches!(self, Float16 | BFloat16 | Float32 | Float64 | Complex64 | Complex128)
    }

    /// Whether elements can be added.
    pub fn is_number(self) -> bool {
        !matches!(self, Self::Bool | Self::Opaque { .. })
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Opaque { label, .. } => {
                f.write_str(String::from_utf8_lossy(label).trim_end_matches('\0'))
            }
            _ => f.write_str(self.into()),
        }
    }
}

/// A Rust type that tensors can hold.
pub trait Element: bytemuck::Pod + Send + Sync {
    /// Its run-time description.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($rust:ty => $dtype:ident),*) => {
        $(impl Element for $rust { const DTYPE: DType = DType::$dtype; })*
    };
}

elements!(half::f16 => Float16, half::bf16 => BFloat16, f32 => Float32, f64 => Float64);
elements!(i8 => Int8, i16 => Int16, i32 => Int32, i64 => Int64);
elements!(u8 => UInt8, u16 => UInt16, u32 => UInt32, u64 => UInt64);
