//! The numbers that codecs take.

use bytemuck::Pod;
use num_traits::Float;

/// `f32` or `f64`.
pub(crate) trait Real: Float + Pod + Into<f64> {
    #[inline(always)]
    fn of(value: f64) -> Self {
        num_traits::cast(value).expect("floats always convert")
    }

    fn whole(value: i32) -> Self;

    /// The lowest bits of the mantissa.
    fn low_bits(self) -> u32;
}

macro_rules! reals {
    ($($float:ty),*) => {$(
        impl Real for $float {
            #[inline(always)]
            fn whole(value: i32) -> Self {
                value as Self
            }

            #[inline(always)]
            fn low_bits(self) -> u32 {
                self.to_bits() as u32
            }
        }
    )*};
}

reals!(f32, f64);
